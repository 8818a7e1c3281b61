apiVersion: v1
kind: Pod
metadata:
  name: etcd-manager-main
  namespace: kube-system
spec:
  containers:
  - name: etcd-manager
    image: mirror.example.com/etcd-manager:v3
    command:
    - /bin/sh
    - -c
    - exec /ko-app/etcd-manager --backup-store=s3://example-state/shop.example.com/backups/etcd/main
      --volume-name-tag=k8s.io/etcd/main --volume-tag=kubernetes.io/cluster/shop.example.com=owned
