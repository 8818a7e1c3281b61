# For the chart aws-cloud-controller-manager. See docs/recipes.md.

image:
  tag: v1.34.3 # The same minor version as kubernetes_version.

# Only the host's network reaches the instance's IAM role.
hostNetworking: true

args:
  - --cloud-provider=aws
  - --configure-cloud-routes=false # The network add-on carries pods' traffic.
  - --v=2

# The chart's own list would keep it off a Node that is not Ready yet.
tolerations:
  - operator: Exists
