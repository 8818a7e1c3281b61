EtcdClusterNames: [main, events]
etcdManifests:
- s3://example-state/demo/manifests/etcd/main.yaml
- s3://example-state/demo/manifests/etcd/events.yaml
channelsManifest: s3://example-state/demo/manifests/channels.yaml
configStore: {keypairs: "s3://example-state/demo/pki", secrets: "s3://example-state/demo/secrets"}
APIServerConfig:
  ClusterDNSDomain: cluster.local
  ServiceAccountPublicKeys: public
  KubeAPIServer: {image: "registry.k8s.io/kube-apiserver:v1.34.3", securePort: 443}
ControlPlaneConfig:
  KubeControllerManager: {image: "registry.k8s.io/kube-controller-manager:v1.34.3"}
  KubeScheduler: {image: "registry.k8s.io/kube-scheduler:v1.34.3"}
