//! Every finding's stable code, grace period, meaning and fix. `docs/findings.md` is generated from it.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// It stops a phase.
    Error,
    /// The node works, but something needs attention.
    Warning,
    /// Nothing is wrong.
    Notice,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub id: &'static str,
    /// How long the condition may last on a healthy boot. Until then it is a wait, not a finding.
    pub grace: Duration,
    pub meaning: &'static str,
    pub fix: &'static str,
}

impl Entry {
    /// The grace period, in words.
    pub fn when(&self) -> String {
        match self.grace.as_secs() {
            0 => "at once".into(),
            seconds => format!("after {seconds} seconds"),
        }
    }
}

macro_rules! catalogue {
    ($($code:ident $id:literal $grace:literal $meaning:literal $fix:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Code { $($code),* }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code),*];

            pub fn entry(self) -> Entry {
                match self {
                    $(Self::$code => Entry {
                        id: $id, grace: Duration::from_secs($grace), meaning: $meaning, fix: $fix,
                    }),*
                }
            }
        }
    };
}

catalogue! {
    MetadataUnreachable "metadata-unreachable" 15
        "The instance metadata service does not answer, so the agent cannot tell which instance this is."
        "Run `aws ec2 modify-instance-metadata-options --instance-id ID --http-endpoint enabled`, and check that no firewall rule blocks 169.254.169.254.";
    NoBootConfig "no-boot-config" 30
        "Neither the boot config file nor the user data says where the state store is and which instance group this is."
        "Put `store = \"s3://BUCKET/PREFIX\"` and `group = \"NAME\"` in the launch template's user data, or in /etc/bootstrap-agent/agent.toml.";
    BootConfigInvalid "boot-config-invalid" 0
        "The boot config was found but cannot be used. A node that has been ready keeps using its last good boot config."
        "Correct the user data and replace the instance, or write a correct /etc/bootstrap-agent/agent.toml, which takes precedence.";
    NoCredentials "no-credentials" 15
        "The instance has no IAM role, or AWS does not accept its credentials."
        "Attach an instance profile: `aws ec2 associate-iam-instance-profile --instance-id ID --iam-instance-profile Name=PROFILE`.";
    ClockWrong "clock-wrong" 10
        "The node's clock is so far off that signatures and certificates fail."
        "Run chrony or systemd-timesyncd against the Amazon Time Sync Service, 169.254.169.123.";
    EndpointUnreachable "endpoint-unreachable" 15
        "A service does not answer. The finding names the host and the step: DNS, TCP, TLS or the reply."
        "Give the subnet a route to the host, by a NAT gateway, a VPC endpoint or a proxy.";
    PermissionDenied "permission-denied" 10
        "The instance's role lacks a permission. The finding names the action and the resource."
        "Allow the action in the role's policy, and check for a deny in a permissions boundary, an SCP or an endpoint policy.";
    AwsThrottled "aws-throttled" 45
        "AWS keeps throttling a call. The limits are shared by the whole account."
        "The agent backs off and retries by itself. If this lasts, look in CloudTrail for what is making so many calls.";
    AwsError "aws-error" 20
        "An AWS call keeps failing for a reason that has no finding of its own."
        "Look up the error code in the service's API reference. AWS Support can trace the request id.";
    HostError "host-error" 10
        "An operation on this machine keeps failing."
        "Act on the error shown. A full or read-only root filesystem is the usual cause.";
    StepOverdue "step-overdue" 45
        "One step is taking unusually long. That can be normal when a large filesystem is being checked."
        "Look for the process with `systemctl status bootstrap-agent`, and for I/O errors with `dmesg`.";
    ChangeDoesNotHold "change-does-not-hold" 30
        "The agent made a change, but something keeps reverting it. After three repairs the agent backs off, for one to ten minutes each time."
        "Find what else manages this, such as configuration management or a DaemonSet, and stop one of the two.";
    Paused "paused" 0
        "An operator has paused repairs. If this is shown as an error, the node needs the named change, and the pause is blocking it."
        "Run `agent resume` when the work is done.";
    InWarmPool "in-warm-pool" 0
        "The instance is in a warm pool. It prepares the host and pulls images, but runs no kubelet and has no etcd volumes or DNS records."
        "Nothing is wrong. It joins when Auto Scaling puts it into service.";
    Leaving "leaving" 0
        "The instance is about to go away. It detaches its etcd volumes, removes its DNS records, and repairs nothing until it boots again."
        "Nothing is wrong. If it should stay after all, reboot it.";
    LifecycleStateAwaited "lifecycle-state-awaited" 30
        "The config has a lifecycle hook, and neither the metadata service nor Auto Scaling has said whether this instance is meant for a warm pool. After 90 seconds it joins."
        "Wait. If the instance is in no Auto Scaling group, give it an instance group without hooks.";
    HookNotPending "hook-not-pending" 45
        "Auto Scaling is waiting on a lifecycle hook for this instance, but not on the hook that the config names."
        "Compare `launch_hook` and `termination_hook` with `aws autoscaling describe-lifecycle-hooks`. If the hook belongs to another tool, wait for that tool to complete it.";
    ImageNotPulled "image-not-pulled" 20
        "An instance in a warm pool cannot pull an image ahead of time. kubelet pulls it when a pod needs it."
        "Check the image's name and the route to its registry. The agent has a login only for ECR, with `ecr_credential_provider`.";
    StateUnreadable "state-unreadable" 0
        "A file in the agent's state directory is damaged, or was written by a newer agent."
        "If the agent was downgraded, install the newer one again. Otherwise follow the finding's own fix. Files that can be rebuilt are rebuilt without this finding.";

    StoreObjectMissing "store-object-missing" 10
        "An object that this node needs is not in the state store."
        "Create the state store with `agent cluster init`, upload the object, or correct `store` in the boot config.";
    StoreDenied "store-denied" 10
        "S3 refuses access to an object. If the role lacks s3:ListBucket, S3 also denies access when the object does not exist."
        "Allow the action on the object, check the bucket policy, and check that the object exists.";
    StoreKeyDenied "store-key-denied" 10
        "An object is encrypted with a KMS key that the instance's role may not use."
        "Allow kms:Decrypt on the key, and kms:GenerateDataKey for writes, in both the role's policy and the key's.";
    ConfigInvalid "config-invalid" 0
        "The cluster.toml, nodeupconfig.yaml or NodeConfig cannot be used, or asks for something that the agent does not do. A node that has a good copy keeps using it."
        "Correct the file, and upload it with `agent cluster publish`.";
    ConfigFailsCheck "config-fails-check" 60
        "The node's cluster.toml has a flag or a setting that a program would refuse or ignore. It was published before `agent check` looked for that, or uploaded by hand. Nodes still boot with it, so that a scale-up is not stopped."
        "Run `agent check` on the file, correct it, and publish it.";
    ConfigPending "config-pending" 0
        "The state store has a different cluster.toml from the one that this node is running with, or a newly installed agent would write different files."
        "Run `agent cluster rollout`. Or on this node, see what it would change with `agent plan`, and apply it with `agent apply`.";
    CanaryAwaited "canary-awaited" 45
        "The published config has not passed a canary in this instance group. The node uses the one that passed last, or waits if there is none."
        "Run `agent cluster rollout`. If another instance is the canary, `agent cluster status` shows what holds that up; terminate it, and another takes its place.";
    DrainBlocked "drain-blocked" 30
        "The node is being drained, and a pod cannot be evicted or does not end."
        "Let more of that pod's replicas become ready, or loosen its PodDisruptionBudget.";
    BackupUnproved "backup-unproved" 0
        "A snapshot could not be restored into a scratch directory, so a real restore from it may fail too."
        "Make room on the root disk for twice etcd's database, and check that etcd's image has etcdutl. If the snapshot is damaged, run `agent cluster backup`.";
    ConfigRolledBack "config-rolled-back" 0
        "A rollout or `agent apply` tried the state store's cluster.toml or a new agent's files, and the node was not ready again in time. The node has rolled back to its last good config."
        "Act on the cause shown, publish a corrected config, and run `agent cluster rollout`.";
    ConfigNotPinned "config-not-pinned" 0
        "The boot config pins a cluster.toml by its hash, and the file in the state store has a different hash."
        "If the state store's file is the intended one, the user data is stale: put the new hash in it. Otherwise publish the pinned file again. A pin by `config_version` keeps working when the file is edited.";

    ProtectionPending "protection-pending" 0
        "The cluster is older than one of the agent's protections, and has yet to take it. The evidence names whatever runs today and would be refused."
        "Run `agent cluster protect`, and then `agent cluster rollout`.";
    PolicyOutdated "policy-outdated" 0
        "The instance's role is from before the protections, so the node cannot read them or take part in them."
        "Regenerate the group's policy with `agent iam-policy`, and apply it.";

    PkiInvalid "pki-invalid" 0
        "A CA or a key under pki/private/ in the state store is malformed."
        "Restore the S3 object's earlier version. Never generate a new CA or key for a cluster that has run.";

    NoVolumes "no-volumes" 15
        "No EBS volume carries the tags of this cluster's etcd members."
        "Create one volume per member and etcd cluster, tagged kubernetes.io/cluster/CLUSTER=owned and k8s.io/etcd/main=MEMBER/ALL,MEMBERS.";
    SlotInOtherZone "slot-in-other-zone" 15
        "An etcd member's volumes (a slot) are free, but are in a different availability zone from this instance."
        "Launch the instance in the volumes' zone. Give each etcd member an Auto Scaling group with one subnet.";
    NoFreeSlot "no-free-slot" 30
        "Every etcd member's volumes (every slot) that this instance could use are attached to other instances."
        "If this instance replaces one that is shutting down, wait. Otherwise there are more instances than members: make the group smaller, or add members.";
    SlotHeldUnderHook "slot-held-under-hook" 30
        "This instance cannot complete its launch hook until it has an etcd member's volumes (a slot). Auto Scaling may be keeping the old instance, which has those volumes, until that hook completes."
        "Terminate the old instance. Give the Auto Scaling group a maintenance policy with a maximum healthy percentage of 100, and suspend AZRebalance, so that it terminates before it launches.";
    SlotAmbiguous "slot-ambiguous" 0
        "Several volumes are tagged for the same etcd member, as happens when a snapshot is restored with its tags."
        "Decide which volume holds the member's data, and remove the k8s.io/etcd/ tag from the others.";
    SlotIncomplete "slot-incomplete" 15
        "An etcd member needs one tagged volume for each of its etcd clusters, and one of them is missing from this zone."
        "Create the missing volume in the same zone as the member's main volume, and tag it. If it was lost, run `agent cluster member replace MEMBER --new-volume`.";
    VolumeMultiAttach "volume-multi-attach" 0
        "A volume has Multi-Attach on, so that two instances could write to it at once."
        "While it is detached, run `aws ec2 modify-volume --volume-id ID --no-multi-attach-enabled`.";
    VolumeHeldElsewhere "volume-held-elsewhere" 45
        "Another instance still holds one of this member's volumes. The agent never takes a volume by force."
        "If the holder is shutting down, wait. If it is hung, stop or terminate it.";
    VolumeStuck "volume-stuck" 45
        "EC2 accepted an attach or a detach and has not finished it."
        "After 90 seconds the agent undoes an attach and tries another device name. If that does not help, replace the instance.";
    VolumeKeyUnusable "volume-key-unusable" 0
        "An encrypted volume does not attach, because the instance's role may not use its KMS key or the key is disabled."
        "Allow kms:CreateGrant, kms:Decrypt, kms:DescribeKey, kms:GenerateDataKeyWithoutPlaintext and kms:ReEncrypt* on the key, in both the role's policy and the key's. `agent iam-policy` does so if the config has the volume's `kms_key`.";
    DeviceMissing "device-missing" 30
        "EC2 says that a volume is attached, but the kernel shows no such disk."
        "Build the image with the nvme driver and PCI hot-plug, and look for errors with `dmesg`.";
    DiskUnreadable "disk-unreadable" 10
        "A volume cannot be read, or something else has it open. The agent does not write to a disk that it could not examine."
        "Look for I/O errors with `dmesg`, and check the volume with `aws ec2 describe-volume-status`.";
    VolumeUnexpectedContents "volume-unexpected-contents" 0
        "A volume holds something other than this member's filesystem. It was left untouched."
        "Take a snapshot and inspect it. If it is the wrong volume, move its k8s.io/etcd/ tag to the right one.";
    VolumeEmptied "volume-emptied" 0
        "A volume that was in use, or that came from a snapshot, shows no filesystem. It was left untouched."
        "Run `agent cluster member replace MEMBER --new-volume`. If the agent does not run your etcd, restore the volume from a snapshot instead.";
    FilesystemDamaged "filesystem-damaged" 0
        "A volume's filesystem has errors that cannot be repaired safely, or has turned read-only under programs that the agent cannot stop. etcd's own volumes are checked and mounted again without this finding."
        "Stop the agent, take a snapshot, run e2fsck or xfs_repair on the unmounted device, and start the agent again.";
    VolumeNearlyFull "volume-nearly-full" 0
        "A volume's filesystem is at least 90% full."
        "Enlarge the volume with `aws ec2 modify-volume`. The agent grows the filesystem while it is in use.";
    RootDiskNearlyFull "root-disk-nearly-full" 0
        "The root filesystem, or one with containerd's, kubelet's or the agent's data, has used 90% of its bytes or of its inodes. kubelet evicts pods, and backups and changes of config fail."
        "Find what fills it with `du -xh / | sort -h`. Or enlarge the volume with `aws ec2 modify-volume`, and reboot.";
    DataVolumeUnavailable "data-volume-unavailable" 30
        "No volume that the group's `volumes` selects is free in this zone. Multi-Attach volumes and etcd's do not count."
        "Create a matching volume in this zone, or terminate the instance that holds one.";
    MountInTheWay "mount-in-the-way" 10
        "Another filesystem is mounted where a volume belongs, or a volume that must be released is still in use."
        "Find what uses the mount with `fuser -vm PATH`, stop it, and unmount it.";

    EtcdFoundingRefused "etcd-founding-refused" 0
        "The agent will not bootstrap a new etcd cluster or member, because existing volumes or backups may hold an earlier cluster's data. Nothing was changed."
        "If the state store is the wrong one or has lost etcd/, correct that. To recover from a backup, or from a snapshot of etcd-manager's or protokube's data, run `agent cluster restore`. To start afresh, use new volumes and move backups/ aside.";
    EtcdRosterUnusable "etcd-roster-unusable" 10
        "The record of an etcd cluster's members (its roster), under etcd/ in the state store, is gone, damaged, or from a newer agent."
        "Restore the S3 object's last version. Each etcd node has a copy in /var/lib/bootstrap-agent/rosters.json.";
    EtcdMembersEdited "etcd-members-edited" 0
        "The members in cluster.toml are not those of the running cluster. Once etcd has been bootstrapped, editing that list changes nothing."
        "Change membership with `agent cluster member add` and `agent cluster member remove`, and then edit `members` in cluster.toml to match.";
    EtcdDiskLost "etcd-disk-lost" 0
        "A member that has run before has lost its data. Starting it empty could lose writes that the cluster has acknowledged."
        "Run `agent cluster member replace MEMBER`, with `--new-volume` unless an empty volume has the member's tags.";
    EtcdVolumeSuperseded "etcd-volume-superseded" 0
        "A volume holds a member's data from before a restore or a replacement. It was left untouched, and its etcd is kept stopped."
        "Terminate this instance, and remove the k8s.io/etcd/ tag from the volume. Delete the volume once you no longer need its data.";
    EtcdNoQuorum "etcd-no-quorum" 45
        "Too few of an etcd cluster's members run and reach each other."
        "Start an instance for each etcd member, in the zone of its volumes, look at `agent status` there, and let members reach each other's etcd ports. If most volumes are gone for good, run `agent cluster restore`.";
    EtcdRestartAwaited "etcd-restart-awaited" 300
        "This member must restart to apply a change. It waits until every member is healthy and none has restarted for two minutes."
        "Bring back the member that is named. If none is, wait: members restart one at a time.";
    EtcdNearlyFull "etcd-nearly-full" 0
        "An etcd cluster's data takes more than 80% of its quota, so that defragmenting gains little. At 100%, etcd refuses writes."
        "Delete objects that you do not need, or raise `quota-backend-bytes` in the etcd cluster's `settings`, and run `agent cluster publish --rollout`.";
    EtcdDefragAwaited "etcd-defrag-awaited" 900
        "This member is to be defragmented. It waits until every member answers, those before it are done, and its volume has room for a copy."
        "Look at `agent status` on the member that is named, or enlarge the volume.";
    EtcdAlarm "etcd-alarm" 0
        "etcd has raised an alarm, and refuses writes."
        "For NOSPACE, the agent drops the history, defragments, and clears the alarm once there is room. If that is not enough, raise `quota-backend-bytes` in the etcd cluster's `settings`, and run `agent cluster publish --rollout`. For CORRUPT, replace the member that etcd's log names, and run `etcdctl alarm disarm`.";
    EtcdJoinStalled "etcd-join-stalled" 45
        "etcd does not accept a new member, or has not yet promoted it from learner to voter. It accepts no new member while another is down, and a learner must catch up first."
        "Bring back or remove any other member that is down. If the database is large, wait for the learner to catch up.";
    EtcdRestoreFails "etcd-restore-fails" 0
        "A snapshot cannot be restored."
        "Check that the image can be pulled and has etcdutl 3.5.10 or later. If the snapshot is damaged, restore another.";
    BackupFails "backup-fails" 45
        "A scheduled snapshot cannot be taken."
        "Act on the error shown. The root disk needs room for one snapshot.";
    BackupOverdue "backup-overdue" 300
        "The newest snapshot of an etcd cluster is older than twice `backups.every`. The etcd leader takes the snapshots, and the other members report this finding."
        "Run `agent status` on the cluster's other members. The leader's status says why, unless its agent is not running.";

    KubeadmFails "kubeadm-fails" 10
        "One of kubeadm's phases fails."
        "Act on its error. kubeadm must be of the minor version in `kubernetes_version`, or the next. Its config is /etc/kubernetes/kubeadm.yaml.";
    StaticPodFailing "static-pod-failing" 50
        "etcd, the API server, the controller manager or the scheduler does not start, or fails its health check."
        "Act on the log shown. Check that the image can be pulled, and any flags and settings that the cluster's config gives it.";
    ApiRestartAwaited "api-restart-awaited" 200
        "This API server must restart to apply a change. It waits until the one that restarted last is back, for ten minutes at most."
        "Look at `agent status` on the node that is named.";
    AddonsAwaited "addons-awaited" 50
        "Another control-plane node has started to install kubeadm's add-ons (kube-proxy and CoreDNS), and has not finished."
        "Look at `agent status` on that node. If it is gone, this one takes over within five minutes.";
    AddonFailing "addon-failing" 45
        "An object of the published add-ons cannot be applied or pruned. The other objects are applied all the same, and nothing is pruned until all are."
        "Correct the manifest, and run `agent cluster publish`. If it changes a field that cannot change, delete the object, and it is made anew.";
    RouteTableMissing "route-table-missing" 0
        "No route table has the cluster's tag, so pods on different nodes cannot reach each other."
        "Tag the route table of each subnet with nodes: kubernetes.io/cluster/CLUSTER=owned. If something else routes pods, set `cni.routes = false`.";
    SourceCheckOn "source-check-on" 0
        "EC2 drops packets for this node's pods, because its source/destination check is on. EC2 lets the agent turn that off only on an instance with one network interface."
        "Run `aws ec2 modify-network-interface-attribute --network-interface-id PRIMARY --no-source-dest-check`. For new instances, attach further interfaces only after the node has joined.";
    RouteRefused "route-refused" 0
        "A Node's pod CIDR has no route, because the route table is full or has another route for it."
        "Have the quota of routes per table raised, or move to a network add-on that needs no routes.";

    ZoneNotFound "zone-not-found" 10
        "The account has no hosted zone with the configured name or id."
        "Create the zone, or correct `dns.zone` or `dns.zone_id`.";
    ZoneAmbiguous "zone-ambiguous" 0
        "Several hosted zones have the configured name."
        "Set `dns.zone_id`, or `dns.visibility` to choose between a public and a private zone.";
    NameOutsideZone "name-outside-zone" 0
        "The cluster's DNS names do not lie within the hosted zone."
        "Use a zone whose name is the cluster's name or a parent of it.";
    RecordForeign "record-foreign" 0
        "A DNS name that this node must publish already has a record that the node does not own. The record was left alone."
        "If the record is obsolete, delete it. If another cluster uses it, give the clusters different names.";
    RecordNotInSync "record-not-in-sync" 75
        "Route 53 accepted a change, but does not yet serve it everywhere."
        "Wait, and check the AWS Health Dashboard. Do not look the name up meanwhile: resolvers would cache it as missing.";
    ZoneNotDelegated "zone-not-delegated" 0
        "The records are published, but the parent zone does not send resolvers to this hosted zone."
        "In the parent zone, set the NS records for the zone's name to the hosted zone's own name servers.";
    ZoneNotInVpc "zone-not-in-vpc" 0
        "The records are published in a private zone that is not associated with this VPC."
        "Run `aws route53 associate-vpc-with-hosted-zone`.";
    RecordCached "record-cached" 20
        "The record is published, but this node's resolver still holds an earlier answer."
        "Wait for the time shown. To shorten it in future, lower the TTL of the zone's SOA record.";
    RecordNotResolving "record-not-resolving" 20
        "The record is published, but this node's resolver gives no usable answer for it."
        "Check the VPC's enableDnsSupport and enableDnsHostnames, its DHCP options, and any Resolver forwarding rule.";

    ProgramMissing "program-missing" 10
        "The image lacks a program, a unit or a kernel module that the node needs."
        "Install it in the image.";
    ImageNotClean "image-not-clean" 0
        "The disk that is to become an image holds an earlier boot's state, which every instance would inherit. It may hold keys."
        "Bake from a fresh instance on which the agent never ran, or run `agent reset` and delete what is still listed.";
    BinaryUnavailable "binary-unavailable" 15
        "No mirror gives a file with the hash that the config lists. Nothing that was downloaded has been used."
        "Correct the URL or the hash, or the route or the permission that the evidence names.";
    FileInTheWay "file-in-the-way" 0
        "The image has a file where a downloaded program belongs, or a symbolic link where a configured file or unit belongs. It was left as it is."
        "Remove it from the image, or take the entry out of `binaries`, `files` or `units`.";
    ResolverLoopback "resolver-loopback" 30
        "The only name servers are on loopback, which pods cannot reach. CoreDNS would forward to itself."
        "Set kubelet's `resolvConf` to a file that lists the real name servers.";
    CgroupV1 "cgroup-v1" 0
        "The host uses cgroup v1, on which kubelet 1.35 and later refuses to start."
        "Boot with systemd.unified_cgroup_hierarchy=1, or set kubelet's `failCgroupV1 = false`.";
    SwapOn "swap-on" 0
        "Swap is on, and kubelet is set to refuse it. Only `agent doctor` reports this: the daemon turns swap off."
        "Run `swapoff -a` and remove the swap entry from /etc/fstab, or set kubelet's `failSwapOn = false`.";
    CgroupDriverMismatch "cgroup-driver-mismatch" 0
        "kubelet and the container runtime use different cgroup drivers, so pods keep restarting."
        "Set kubelet's `cgroupDriver` to systemd and runc's `SystemdCgroup` to true, and restart both.";
    RuntimeTooOld "runtime-too-old" 0
        "containerd 1.x does not support Kubernetes 1.36 and later, and kubelet 1.38 refuses it."
        "Put containerd 2.2 or later in the image.";
    HostNetworkRival "host-network-rival" 0
        "firewalld or NetworkManager's nm-cloud-setup is active. Either one breaks pods' traffic, though the Node is Ready."
        "Disable it in the image.";
    UnitStale "unit-stale" 0
        "A unit's files have changed since systemd loaded them. Only `agent doctor` reports this: the daemon reloads."
        "Run `systemctl daemon-reload`, then restart the unit.";
    UnitMasked "unit-masked" 0
        "A unit is masked. Someone did that on purpose, so the agent leaves it."
        "Run `systemctl unmask UNIT`.";
    UnitJobWaiting "unit-job-waiting" 30
        "systemd holds back a unit's start until another job ends."
        "Let the job in the way end, or remove the ordering. In user data, start units with --no-block.";
    UnitCommandFails "unit-command-fails" 10
        "A unit cannot start, because one of its ExecStartPre commands fails. The agent's own files have none."
        "Correct or remove the command. `systemctl cat UNIT` shows which file has it.";
    UnitFailing "unit-failing" 40
        "A unit does not start, keeps exiting, or fails its health check."
        "Read its log with `journalctl -u UNIT`.";

    JoinSecretInvalid "join-secret-invalid" 0
        "The CA certificate or the join token in the state store is malformed."
        "Upload the cluster's CA in PEM form as pki/ca.crt, and the output of `kubeadm token create` as join/token.";
    JoinUnanswered "join-unanswered" 45
        "The node has asked for its kubelet's certificates, and has no answer that it can use."
        "Run `agent cluster status`: a control plane answers once its API is up and its name is served. If one has answered, check this node's clock.";
    JoinRefused "join-refused" 30
        "The control plane signs only for a running instance in its own account and region, with that instance's own name and addresses."
        "Act on the reason shown. The node keeps asking.";
    KubeletIdentityForeign "kubelet-identity-foreign" 0
        "kubelet's certificate belongs to another node, and another tool obtained it, so it is not the agent's to remove. The agent keeps kubelet stopped."
        "Delete /etc/kubernetes/kubelet.conf and /var/lib/kubelet/pki, here and in the image.";
    CertificateExpired "certificate-expired" 0
        "kubelet's client certificate or the cluster's CA has expired. If it is kubelet's certificate, the daemon rejoins the node by itself."
        "Join the node again with a new token. On a kubeadm node, remove /etc/kubernetes/kubelet.conf and run `kubeadm join` again.";
    ApiNameUnresolved "api-name-unresolved" 20
        "The API server's name does not resolve."
        "Check that the record is published, that its zone is delegated or associated with this VPC, and `cluster.api_endpoint`.";
    ApiUnreachable "api-unreachable" 20
        "The API server does not answer, or answers with errors."
        "Check that the control plane is up, and that security groups let this node reach its port.";
    ApiUntrusted "api-untrusted" 10
        "The API server's certificate is not signed by the cluster's CA, is out of date, or does not carry the endpoint's name."
        "Check that pki/ca.crt is this cluster's CA, and that the endpoint's name is among the SANs of the server's certificate.";
    TokenRejected "token-rejected" 15
        "The API server does not accept the join token. Tokens expire, after 24 hours by default."
        "Look at `agent status` on the control plane. For a cluster that the agent does not run, use `agent cluster token`.";
    CertificateNotIssued "certificate-not-issued" 45
        "The token is accepted, but kubelet has not been given its certificate."
        "Look at `kubectl get csr`. Check that the controller manager runs, and that the binding kubeadm:node-autoapprove-bootstrap exists.";
    CredentialRejected "credential-rejected" 15
        "The API server does not accept kubelet's certificate, as happens when the cluster is rebuilt."
        "Delete /etc/kubernetes/kubelet.conf and /var/lib/kubelet/pki. The agent then joins afresh.";
    VersionSkew "version-skew" 0
        "kubelet is newer than the API server, or more than three minor versions older. Or a new API server's version would break the version skew policy for the running cluster."
        "Use an image whose kubelet suits the control plane. Upgrade the control plane first.";
    NodeNotRegistered "node-not-registered" 50
        "kubelet has its certificate, but the cluster has no Node of this name."
        "The agent restarts kubelet so that it registers again. If that does not help, read `journalctl -u kubelet`.";

    NoPodCidr "no-pod-cidr" 30
        "The cluster has not given this Node a pod CIDR."
        "Run the controller manager with --allocate-node-cidrs=true and --cluster-cidr, and check that the range is not used up.";
    CniPluginUnusable "cni-plugin-unusable" 10
        "A CNI plugin is missing, or does not support the config's cniVersion."
        "Install the CNI plugins, 1.0 or later, in the image, or point `cni.bin_dir` at them.";
    CniConfigShadowed "cni-config-shadowed" 0
        "Another file in /etc/cni/net.d sorts first, and the runtime uses only the first."
        "Delete the file, here and in the image. Then recreate the pods that got addresses from it.";
    CniConfigNotLoaded "cni-config-not-loaded" 20
        "The CNI config is in place, and the runtime has not loaded it, though the agent wrote it a second time."
        "Act on the runtime's message. If it names no fault in the config, run `systemctl restart containerd`.";
    CniConfigMissing "cni-config-missing" 0
        "The runtime has no CNI config that it can load, so the Node stays NotReady. Only `agent doctor` reports this."
        "Install a network add-on, or restart its pod on this node so that it writes the config again.";
    CniPodMissing "cni-pod-missing" 45
        "The node has no CNI config, and no network add-on has a pod here to write one."
        "Install a network add-on. If there is one, make its DaemonSet select this node and tolerate its taints.";
    CniPodImage "cni-pod-image" 20
        "The network add-on's pod cannot pull its image."
        "Check the image's name, the route to the registry, and the role's permission to pull.";
    CniPodFailing "cni-pod-failing" 45
        "The network add-on's pod keeps crashing, or has not written a CNI config."
        "Read its log with `kubectl logs --previous`.";
    PodMtuStale "pod-mtu-stale" 0
        "The MTU has been lowered. The bridge and new pods follow, but running pods keep the old one, and their large packets are dropped."
        "Delete the pods that are named, so that they are made again.";
    SystemPodImage "system-pod-image" 0
        "A pod in kube-system on this node, such as kube-proxy or CoreDNS, cannot pull its image."
        "Check the image's name, the route to the registry and the login. A mirror in `image_repository` must have each image under the same path as registry.k8s.io.";
    NodeNotReady "node-not-ready" 50
        "The API server says that the Node is not Ready, for the reason shown."
        "See `kubectl describe node` and `journalctl -u kubelet`.";
    CloudControllerAwaited "cloud-controller-awaited" 45
        "The Node has the taint node.cloudprovider.kubernetes.io/uninitialized, which only a cloud controller may remove."
        "Install the AWS cloud controller manager, or set `cluster.cloud_provider = \"none\"` and replace the node.";

    NotCarriedOut "not-carried-out" 0
        "The config that this node has saved has a setting that the agent does not support. The node keeps running without that setting, but a new node would be refused."
        "Before you replace the instance, remove the setting, add the missing program to the image, or go back to nodeup or nodeadm for this group.";
    CloudInitAwaited "cloud-init-awaited" 45
        "The user data has parts beside the NodeConfig, and containerd and kubelet do not start until cloud-init has run them."
        "See what it is doing with `systemctl status cloud-final` and in /var/log/cloud-init-output.log. A script that waits for kubelet or for the Node never ends by itself: have it call `agent wait` first, which lets the boot continue. To continue now: touch /run/bootstrap-agent/scripts-done";
    ChannelNotApplied "channel-not-applied" 300
        "kOps' `channels` keeps failing on a channel of add-ons. It also fails while an add-on is not healthy, as on a new cluster with no workers yet."
        "Act on its message, and look for pods that are not ready with `kubectl -n kube-system get pods`. It is tried again every minute.";
    PackageNotInstalled "package-not-installed" 10
        "The package manager cannot install a package that the node needs."
        "Act on its message, which is most often about reaching the package mirror. Packages that are in the image are not fetched.";
    ImageNotLoaded "image-not-loaded" 10
        "An image that the node cannot work without cannot be pulled or imported: the pause image, a static pod's new one, or one that kOps preloads."
        "Check the image's name. Give the subnet a route to the registry, or put the image in the AMI. A private ECR needs `ecr_credential_provider`. On EKS, containerd's config can name another sandbox image.";
    KopsConfigMismatch "kops-config-mismatch" 0
        "The group's nodeupconfig.yaml is not the one whose hash is in this instance's user data."
        "The instance's launch template is older than the state store. Finish `kops update cluster --yes`, then replace the instance.";
    KopsControllerFails "kops-controller-fails" 20
        "kops-controller cannot be reached or trusted, or it answers with an error."
        "Check that the control plane is up, and that its security group admits this node on port 3988.";
    KopsTokenRefused "kops-token-refused" 15
        "kops-controller does not accept this instance's signed STS call, and does not say why."
        "The instance needs the IAM role of a kOps node group, the cluster's tags and a correct clock. The reason is in: kubectl -n kube-system logs ds/kops-controller";
    KopsNodeExists "kops-node-exists" 45
        "kops-controller answers no instance whose Node is already Ready, and this instance has no copy of its config or certificates."
        "Drain the Node and run `systemctl stop kubelet`. Once the Node is NotReady, the agent goes on by itself.";
    PlaceholderAddress "placeholder-address" 20
        "A DNS name of the cluster still has the placeholder address that kOps created it with, so dns-controller has not published the real one."
        "The cause is on the control plane, most often with etcd: run `agent status` there. If its API is up, read dns-controller's log.";
    EksRoleUnmapped "eks-role-unmapped" 15
        "The EKS cluster does not recognise this instance's IAM role as a node role."
        "Run `aws eks create-access-entry --cluster-name NAME --principal-arn ROLE_ARN --type EC2_LINUX`, or map the role in aws-auth. Check too that the cluster's name is exact.";
    EksEndpointBlocked "eks-endpoint-blocked" 20
        "The EKS cluster's endpoint does not resolve or does not answer. The finding says whether it is the private or the public one."
        "Check the endpoint's access settings, the cluster's security group and the subnet's routes.";
    VpcCniAbsent "vpc-cni-absent" 45
        "The Node has no network, and neither the VPC CNI nor another add-on has a pod here."
        "Run `aws eks create-addon --cluster-name NAME --addon-name vpc-cni`. If it is there, make aws-node tolerate this node's taints.";
    VpcCniDenied "vpc-cni-denied" 10
        "The VPC CNI may not make an EC2 call that it needs for this IP family."
        "Give the node's role, or aws-node's, the CNI policy for the cluster's IP family.";
    EcrUnreachable "ecr-unreachable" 20
        "The network add-on's image cannot be pulled from ECR."
        "Give the subnet a NAT gateway, or VPC endpoints for ecr.api, ecr.dkr and s3.";
    SubnetFull "subnet-full" 10
        "The VPC CNI cannot get addresses or prefixes for pods, as the subnet has none left."
        "Launch the group in a larger subnet, add a secondary CIDR for pods, or lower WARM_IP_TARGET.";
}

impl Code {
    pub fn id(self) -> &'static str {
        self.entry().id
    }

    /// Whether it is only a notice, when it does not stop a phase.
    pub fn is_benign(self) -> bool {
        matches!(self, Self::ConfigPending | Self::InWarmPool | Self::Leaving)
    }

    /// Whether the fix may lie in the instance's IAM role, so that the role is part of the evidence.
    pub fn concerns_role(self) -> bool {
        use Code::*;
        matches!(
            self,
            PermissionDenied | StoreDenied | StoreKeyDenied | StoreObjectMissing | VolumeKeyUnusable
        ) || matches!(self, KopsTokenRefused | EksRoleUnmapped | VpcCniDenied | EcrUnreachable)
    }
}
