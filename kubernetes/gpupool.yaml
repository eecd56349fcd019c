# gpupool's DRA driver. docs/kubernetes.md says how to install it, and why each right is needed.
apiVersion: v1
kind: Namespace
metadata:
  name: gpupool
  labels:
    # The plugin mounts folders of the host.
    pod-security.kubernetes.io/enforce: privileged
---
# One Secret for each claim's lease, and nothing else.
apiVersion: v1
kind: Namespace
metadata:
  name: gpupool-leases
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpupool
spec:
  selectors:
    - cel:
        expression: device.driver == "gpupool.internal" && device.attributes["gpupool.internal"].slice == ""
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpupool-slice
spec:
  selectors:
    - cel:
        expression: device.driver == "gpupool.internal" && device.attributes["gpupool.internal"].slice != ""
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: controller, namespace: gpupool}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupool-controller
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpupool-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupool-controller}
subjects: [{kind: ServiceAccount, name: controller, namespace: gpupool}]
---
# A role cannot tell one driver's ResourceSlices from another's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpupool-controller
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: is-the-controller
      expression: request.userInfo.username == "system:serviceaccount:gpupool:controller"
  validations:
    - expression: '(request.operation == "DELETE" ? oldObject : object).spec.driver == "gpupool.internal"'
      message: gpupool's controller may change only its own ResourceSlices
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpupool-controller
spec:
  policyName: gpupool-controller
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: controller, namespace: gpupool-leases}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: controller, namespace: gpupool-leases}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects: [{kind: ServiceAccount, name: controller, namespace: gpupool}]
---
# The replicas elect their leader here.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {name: gpupool-controller, namespace: gpupool}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: controller, namespace: gpupool}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpupool-controller], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: controller, namespace: gpupool}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: controller}
subjects: [{kind: ServiceAccount, name: controller, namespace: gpupool}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: controller, namespace: gpupool}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool-controller}
    spec:
      serviceAccountName: controller
      priorityClassName: system-cluster-critical
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpupool-controller}
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: controller
          image: registry.example/gpupool
          command: [gpupool-kubernetes, controller]
          # GPUPOOL_URL and GPUPOOL_TOKEN.
          envFrom: [{secretRef: {name: pool}}]
          resources:
            requests: {cpu: 20m, memory: 64Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: plugin, namespace: gpupool}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpupool-plugin
rules:
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpupool-plugin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpupool-plugin}
subjects: [{kind: ServiceAccount, name: plugin, namespace: gpupool}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: plugin, namespace: gpupool-leases}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: plugin, namespace: gpupool-leases}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plugin}
subjects: [{kind: ServiceAccount, name: plugin, namespace: gpupool}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: plugin, namespace: gpupool}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpupool-plugin}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpupool-plugin}
    spec:
      serviceAccountName: plugin
      priorityClassName: system-node-critical
      # The devices are offered to every node.
      tolerations: [{operator: Exists}]
      nodeSelector: {kubernetes.io/os: linux}
      containers:
        - name: plugin
          image: registry.example/gpupool
          command: [gpupool-kubernetes, plugin]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            # The host's folders are root's.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: registry, mountPath: /var/lib/kubelet/plugins_registry}
            - {name: own, mountPath: /var/lib/kubelet/plugins/gpupool.internal}
            - {name: cdi, mountPath: /var/run/cdi}
      volumes:
        - {name: registry, hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}}
        - {name: own, hostPath: {path: /var/lib/kubelet/plugins/gpupool.internal, type: DirectoryOrCreate}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
