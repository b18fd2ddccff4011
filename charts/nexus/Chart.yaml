apiVersion: v2
name: nexus
description: Takes algorithm runs over REST, stores them durably and launches them as Jobs on several clusters.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
