# A control plane, in the form of kOps 1.34.
Assets:
  amd64:
  - 1ca4bc7eb9b3d6f1e205da9cfab437c89d3760d0765a29a6bcbccf4ad51a2cb1@https://mirror.example.com/kubelet
  - 7a7f09de08e3dc01c5bbf90657ecc83d5c2da9f5791f1ebe84132b95422878dc@https://mirror.example.com/kubectl
  - fdba3bff749d6e821f67b686481a1471aa2644b9a857514222c7e990261ac258@https://mirror.example.com/ecr-credential-provider-linux-amd64
  - 0fa53c4a71d0a3148553e378ca137e2fcaf5273cecb77fbd6b76129fbd9cf0ed@https://mirror.example.com/cni-plugins-linux-amd64-v1.6.2.tgz
  - 99cce0704abbc1090716101bf87a38ad0687cc290e4f70e47d5cf58372ce34b5@https://mirror.example.com/containerd-2.1.5-linux-amd64.tar.gz
  - 1f9517ce7701947d1ccf813a59c3a5ca5728ae8a412b7f130811086a15cee98f@https://mirror.example.com/runc.amd64
  - b3cd6ebac03236f6d5aea420ffcf40c9b7d4229a55aa5fcb18e0a008259475ee@https://mirror.example.com/protokube
  - 61ffa9c8c703dd5e4e5aaaf434f3f6a301ed4a6656144bff6b81a8de9057cbad@https://mirror.example.com/channels
CAs:
  kubernetes-ca: &ca |
    -----BEGIN CERTIFICATE-----
    MIIBbjCCARSgAwIBAgIUJQkO82xa/xDWwkgY5mHImp5K9gYwCgYIKoZIzj0EAwIw
    FTETMBEGA1UEAwwKa3ViZXJuZXRlczAeFw0yNzAxMTUwNzAwMDBaFw0zNzAxMTIw
    ODAwMDBaMBUxEzARBgNVBAMMCmt1YmVybmV0ZXMwWTATBgcqhkjOPQIBBggqhkjO
    PQMBBwNCAASP4m3Xu5R4I8Dw5fQgzsL6H5MhfrS3yuKT7WayIVimuTDdZXhmx+Tc
    vNIPh7j4ukLehgEQddNbobE9FQ04Dyhdo0IwQDAOBgNVHQ8BAf8EBAMCAoQwHQYD
    VR0OBBYEFDQnHB8yLX+wZDlmE4x4/kjVoSXiMA8GA1UdEwEB/wQFMAMBAf8wCgYI
    KoZIzj0EAwIDSAAwRQIhALSt2g2Yeia/6quVFL97LnZUgkiFc440cxkCemuM07cK
    AiApp0YCF6/JBYSuJjn/eUqhlkSM4FdgsPqjLLjBWIofLg==
    -----END CERTIFICATE-----
  apiserver-aggregator-ca: *ca
  etcd-clients-ca: *ca
  etcd-manager-ca-main: *ca
  etcd-peers-ca-main: *ca
KeypairIDs:
  apiserver-aggregator-ca: "7"
  etcd-clients-ca: "7"
  etcd-manager-ca-main: "7"
  etcd-peers-ca-main: "7"
  kubernetes-ca: "7"
  service-account: "7"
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
  - node-role.kubernetes.io/control-plane=:NoSchedule
containerdConfig:
  logLevel: info
  version: 2.1.5
APIServerConfig:
  API:
    dns: {}
    publicName: api.shop.example.com
  ClusterDNSDomain: cluster.local
  KubeAPIServer:
    anonymousAuth: false
    authorizationMode: Node,RBAC
    etcdServers:
    - https://127.0.0.1:4001
    image: mirror.example.com/kube-apiserver:v1.34.3
    securePort: 443
  ServiceAccountPublicKeys: the public key
ControlPlaneConfig:
  KubeControllerManager:
    clusterName: shop.example.com
    image: mirror.example.com/kube-controller-manager:v1.34.3
    leaderElection:
      leaderElect: true
  KubeScheduler:
    image: mirror.example.com/kube-scheduler:v1.34.3
EtcdClusterNames:
- main
channels:
- s3://example-state/shop.example.com/addons/bootstrap-channel.yaml
configStore:
  keypairs: s3://example-state/shop.example.com/pki
  secrets: s3://example-state/shop.example.com/secrets
etcdManifests:
- s3://example-state/shop.example.com/manifests/etcd/main-control-a.yaml
usesLegacyGossip: false
usesNoneDNS: false
