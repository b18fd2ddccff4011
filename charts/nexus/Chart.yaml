apiVersion: v2
name: nexus
description: Takes algorithm runs over REST, stores them durably and launches them as Jobs on several clusters.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
