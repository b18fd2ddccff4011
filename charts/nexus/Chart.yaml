apiVersion: v2
name: nexus
description: The custom resource definitions for Nexus's templates and workgroups.
version: 0.1.0
