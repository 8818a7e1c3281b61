# For Calico's chart tigera-operator. See docs/recipes.md.

installation:
  cni:
    type: Calico
  calicoNetwork:
    # The Terraform module opens VXLAN's port, and neither BGP's nor IP-in-IP.
    bgp: Disabled
    ipPools:
      - cidr: 100.96.0.0/11 # The same as pod_cidr.
        encapsulation: VXLAN

# Optional parts: the API server for projectcalico.org/v3, flow logs, and their web page.
apiServer:
  enabled: false
goldmane:
  enabled: false
whisker:
  enabled: false
