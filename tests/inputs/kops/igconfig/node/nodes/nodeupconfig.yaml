# A worker, in the form of kOps 1.34.
Assets:
  amd64:
  - 1ca4bc7eb9b3d6f1e205da9cfab437c89d3760d0765a29a6bcbccf4ad51a2cb1@https://mirror.example.com/kubelet
  - 7a7f09de08e3dc01c5bbf90657ecc83d5c2da9f5791f1ebe84132b95422878dc@https://mirror.example.com/kubectl
  - fdba3bff749d6e821f67b686481a1471aa2644b9a857514222c7e990261ac258@https://mirror.example.com/ecr-credential-provider-linux-amd64
  - 0fa53c4a71d0a3148553e378ca137e2fcaf5273cecb77fbd6b76129fbd9cf0ed@https://mirror.example.com/cni-plugins-linux-amd64-v1.6.2.tgz
  - 99cce0704abbc1090716101bf87a38ad0687cc290e4f70e47d5cf58372ce34b5@https://mirror.example.com/containerd-2.1.5-linux-amd64.tar.gz
  - 1f9517ce7701947d1ccf813a59c3a5ca5728ae8a412b7f130811086a15cee98f@https://mirror.example.com/runc.amd64
CAs: {}
KeypairIDs:
  kubernetes-ca: "7"
ClusterName: shop.example.com
KubernetesVersion: 1.34.3
UpdatePolicy: automatic
KubeProxy:
  cpuRequest: 100m
  image: mirror.example.com/kube-proxy:v1.34.3
Networking:
  amazonVPC: {}
  nonMasqueradeCIDR: 172.20.0.0/16
  serviceClusterIPRange: 172.20.0.0/19
KubeletConfig:
  cgroupDriver: systemd
  cloudProvider: external
  clusterDNS: 172.20.0.10
  clusterDomain: cluster.local
  evictionHard: memory.available<200Mi,nodefs.available<10%
  imageMinimumGCAge: 5m0s
  kubeconfigPath: /var/lib/kubelet/kubeconfig
  podInfraContainerImage: mirror.example.com/pause:3.9
  podManifestPath: /etc/kubernetes/manifests
  taints:
  - team=shop:NoSchedule
containerdConfig:
  logLevel: info
  version: 2.1.5
  configAdditions:
    plugins."io.containerd.grpc.v1.cri".enable_unprivileged_ports: "true"
  registryMirrors:
    docker.io:
    - https://mirror.example.com/v2/docker-hub
FileAssets:
- name: greeting
  content: hello
Hooks:
- - name: warm-cache
    before:
    - kubelet.service
    manifest: |
      Type=oneshot
      ExecStart=/usr/bin/true
- null
SysctlParameters:
- vm.swappiness = 1
usesLegacyGossip: false
usesNoneDNS: false
