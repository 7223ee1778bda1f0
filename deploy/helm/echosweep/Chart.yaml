apiVersion: v2
name: echosweep
description: LiDAR sweep segmentation and single-photon reconstruction, behind one HTTP API
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
