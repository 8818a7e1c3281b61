kind: Cluster
metadata: {name: shop.example.com}
spec:
  kubernetesVersion: https://dl.k8s.io/release/v1.34.3
  dnsZone: Z0123456789ABC
  nonMasqueradeCIDR: 172.20.0.0/16
  networking: {kubenet: {}}
  warmPool: {}
  kubelet: {anonymousAuth: false, maxPods: 50, evictionHard: memory.available<1Gi, logLevel: 4}
  etcdClusters:
  - name: main
    etcdMembers: [{name: y, instanceGroup: control}]
---
kind: InstanceGroup
metadata: {name: web}
spec:
  role: Node
  maxSize: 7
  nodeLabels: {spot: true, release: 1.10, node-role.kubernetes.io/web: ''}
  taints: ['dedicated=web:NoSchedule']
  sysctlParameters: ['vm.max_map_count = 262144']
  kubelet: {maxPods: 20}
