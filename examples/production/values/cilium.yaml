# For Cilium's chart. See docs/recipes.md.

# Use each Node's part of pod_cidr. The chart's own pool is 10.0.0.0/8, which overlaps most VPCs.
ipam:
  mode: kubernetes

# With Hubble, each render makes a new CA and puts its key in the manifest.
hubble:
  enabled: false
