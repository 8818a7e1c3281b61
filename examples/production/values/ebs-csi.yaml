# For the chart aws-ebs-csi-driver, with IRSA and no webhook. See docs/recipes.md.

controller:
  region: us-west-2 # CHANGE
  k8sTagClusterId: prod.example.internal
  env:
    - name: AWS_ROLE_ARN
      value: arn:aws:iam::111122223333:role/prod-example-internal-ebs-csi # CHANGE to add_on_roles["ebs-csi"]
    - name: AWS_WEB_IDENTITY_TOKEN_FILE
      value: /var/run/secrets/aws/token
  volumes:
    - name: aws-token
      projected:
        sources:
          - serviceAccountToken: { audience: sts.amazonaws.com, path: token }
  volumeMounts:
    - { name: aws-token, mountPath: /var/run/secrets/aws, readOnly: true }

node:
  # It counts the instance's disks and interfaces in the instance metadata, which only the host's network reaches.
  hostNetwork: true
  enableWindows: false
