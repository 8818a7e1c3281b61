# For the chart cluster-autoscaler, with IRSA and no webhook. See docs/recipes.md.

image:
  tag: v1.34.5 # The same minor version as kubernetes_version.

awsRegion: us-west-2 # CHANGE
autoDiscovery:
  clusterName: prod.example.internal

# The IAM role trusts this name.
rbac:
  serviceAccount:
    name: cluster-autoscaler

# On a control plane, it can start a worker when there is none.
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
tolerations:
  - { key: node-role.kubernetes.io/control-plane, operator: Exists }

extraEnv:
  AWS_ROLE_ARN: arn:aws:iam::111122223333:role/prod-example-internal-cluster-autoscaler # CHANGE to add_on_roles["cluster-autoscaler"]
  AWS_WEB_IDENTITY_TOKEN_FILE: /var/run/secrets/aws/token
extraVolumes:
  - name: aws-token
    projected:
      sources:
        - serviceAccountToken: { audience: sts.amazonaws.com, path: token }
extraVolumeMounts:
  - { name: aws-token, mountPath: /var/run/secrets/aws, readOnly: true }
