# For Karpenter's chart, with IRSA and no webhook. See docs/recipes.md.

settings:
  clusterName: prod.example.internal
  clusterEndpoint: https://load-balancer.invalid:6443 # CHANGE to api_endpoint. Without it, Karpenter asks EKS.

nodeSelector:
  node-role.kubernetes.io/control-plane: ""
tolerations:
  - { key: node-role.kubernetes.io/control-plane, operator: Exists }

controller:
  env:
    - name: AWS_REGION
      value: us-west-2 # CHANGE
    - name: AWS_ROLE_ARN
      value: arn:aws:iam::111122223333:role/karpenter # CHANGE to a role that trusts kube-system:karpenter
    - name: AWS_WEB_IDENTITY_TOKEN_FILE
      value: /var/run/secrets/aws/token
  extraVolumeMounts:
    - { name: aws-token, mountPath: /var/run/secrets/aws, readOnly: true }
extraVolumes:
  - name: aws-token
    projected:
      sources:
        - serviceAccountToken: { audience: sts.amazonaws.com, path: token }
