# Keeps a fresh join token in the state store, for workers of a cluster that kubeadm or Kubespray made.
# Set the image and the two variables at the end. docs/joining.md has the IAM policy.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bootstrap-agent-token
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: bootstrap-agent-token
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bootstrap-agent-token
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: bootstrap-agent-token
subjects:
  - kind: ServiceAccount
    name: bootstrap-agent-token
    namespace: kube-system
---
# RBAC cannot say which kind of Secret may be created. This needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: bootstrap-agent-token
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        operations: [CREATE]
  matchConditions:
    - name: is-the-job
      expression: request.userInfo.username == "system:serviceaccount:kube-system:bootstrap-agent-token"
  validations:
    - expression: object.type == "bootstrap.kubernetes.io/token" && "expiration" in object.data
      message: this service account may create only bootstrap tokens that expire
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: bootstrap-agent-token
spec:
  policyName: bootstrap-agent-token
  validationActions: [Deny]
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: bootstrap-agent-token
  namespace: kube-system
data:
  kubeconfig: |
    apiVersion: v1
    kind: Config
    current-context: job
    contexts:
      - name: job
        context: {cluster: this, user: job}
    clusters:
      - name: this
        cluster:
          server: https://kubernetes.default.svc
          certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    users:
      - name: job
        user:
          tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: bootstrap-agent-token
  namespace: kube-system
spec:
  # A token lasts two hours, so three runs in a row may fail.
  schedule: "*/25 * * * *"
  concurrencyPolicy: Replace
  jobTemplate:
    spec:
      template:
        spec:
          serviceAccountName: bootstrap-agent-token
          restartPolicy: OnFailure
          priorityClassName: system-cluster-critical
          # It has to run while there is no worker.
          nodeSelector:
            node-role.kubernetes.io/control-plane: ""
          tolerations:
            - key: node-role.kubernetes.io/control-plane
              operator: Exists
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            seccompProfile: {type: RuntimeDefault}
          volumes:
            - name: kubeconfig
              configMap: {name: bootstrap-agent-token}
          containers:
            - name: token
              command: [agent, cluster, token, --renew, --kubeconfig, /etc/token/kubeconfig]
              volumeMounts:
                - {name: kubeconfig, mountPath: /etc/token}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              # For AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, if the pod has neither IRSA nor the instance's role.
              envFrom:
                - secretRef: {name: bootstrap-agent-aws, optional: true}
              image: registry.example.com/bootstrap-agent
              env:
                - {name: BOOTSTRAP_AGENT_STORE, value: "s3://example-state/prod"}
                - {name: AWS_REGION, value: us-west-2}
