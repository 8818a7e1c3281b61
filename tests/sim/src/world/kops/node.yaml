ClusterName: demo.example.com
KubernetesVersion: 1.34.3
UpdatePolicy: automatic
UsesKubenet: true
InstallCNIAssets: true
EnableLifecycleHook: true
SysctlParameters: [vm.swappiness=1]
Networking: {nonMasqueradeCIDR: 100.64.0.0/10, serviceClusterIPRange: 100.64.0.0/13}
KubeletConfig:
  cgroupDriver: systemd
  cloudProvider: external
  clusterDNS: 100.64.0.10
  kubeconfigPath: /var/lib/kubelet/kubeconfig
  podManifestPath: /etc/kubernetes/manifests
KubeProxy: {image: "registry.k8s.io/kube-proxy:v1.34.3", cpuRequest: 100m}
containerdConfig: {version: 1.7.24, sandboxImage: "registry.k8s.io/pause:3.10.1"}
FileAssets: [{name: motd, content: hello}]
Hooks:
- [{name: early, before: [kubelet.service], manifest: "Type=oneshot\nExecStart=true"}]
- null
