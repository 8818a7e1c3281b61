//! A node is who AWS says it is.

use crate::prelude::*;
use agent_clients::join_requests::{Answer, Asker, Request, request_key};
use agent_clients::store::Store;
use agent_model::pki::{self, Certificate};
use agent_sim::cloud::{ACCOUNT, REGION};

scenarios!(
    a_worker_joins_with_no_token,
    a_worker_asks_for_what_is_not_its_own,
    an_instance_that_does_not_run_gets_nothing,
    no_control_plane_answers,
    a_request_that_s3_fails_to_serve_is_not_refused,
    a_request_that_cannot_be_read_is_refused_alone,
    an_answered_request_is_not_taken_for_an_unreadable_one,
    certificates_are_renewed_under_a_ready_node,
    a_renewal_that_fails_leaves_the_node_ready,
    kubelets_files_are_lost,
    the_auto_approval_comes_back,
    the_agents_own_rights_are_deleted,
    a_worker_has_an_older_policy,
    a_clone_never_runs_kubelet_as_the_original,
    what_terminated_instances_leave_in_the_store_is_deleted,
);

const AUTO_APPROVAL: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/kubeadm:node-autoapprove-bootstrap";
const CLIENT_CERTIFICATE: &str = "/var/lib/kubelet/pki/kubelet-client-own.crt";

async fn cluster(world: &World) -> [Instance; 2] {
    world.manage(&example::with_one_member()).await;
    let nodes = [world.member('a'), world.worker()];
    all_converge(&nodes).await;
    nodes
}

fn asker(group: &str, id: &str) -> Asker {
    Asker {
        group: group.parse().unwrap(),
        arn: format!("arn:aws:ec2:{REGION}:{ACCOUNT}:instance/{id}"),
        instance: id.parse().unwrap(),
    }
}

fn request(name: &str, address: &str) -> Request {
    Request {
        node: name.parse().unwrap(),
        addresses: vec![address.parse().unwrap()],
        public_key: pki::public_key_of(&pki::new_key_pair().unwrap().0).unwrap(),
    }
}

fn store() -> Store {
    Store::new(example::STORE.parse().unwrap(), REGION)
}

/// What the control plane says to a request that is made with this node's role.
async fn refusal(node: &Instance, request: &Request) -> Option<String> {
    let (asker, ports) = (asker("nodes", &node.id), node.ports());
    asker.ask(&ports, &store(), request).await.unwrap();
    sleep(secs(10)).await;
    match asker.answer(&ports, &store()).await.unwrap().unwrap() {
        Answer::Refused { why } => Some(why),
        Answer::Signed { .. } => None,
    }
}

fn expiry(node: &Instance) -> std::time::SystemTime {
    let pem = node.machine(|machine| machine.text(CLIENT_CERTIFICATE)).unwrap();
    Certificate::parse(&pem).unwrap().not_after
}

async fn a_worker_joins_with_no_token(world: World) {
    let [_control_plane, worker] = cluster(&world).await;
    assert!(
        world
            .cloud(|cloud| cloud.stored("join/token"))
            .unwrap()
            .starts_with("none")
    );
    let objects = world.with(|state| Vec::from_iter(state.cluster.objects.keys().cloned()));
    assert!(
        !objects
            .iter()
            .any(|path| path.contains("bootstrap-token") || path.contains("autoapprove")),
        "{objects:?}"
    );
    let unit = worker.machine(|machine| machine.text("/etc/systemd/system/kubelet.service.d/90-bootstrap-agent.conf"));
    assert!(!unit.unwrap().contains("--bootstrap-kubeconfig"));
}

async fn a_worker_asks_for_what_is_not_its_own(world: World) {
    let [control_plane, worker] = cluster(&world).await;
    let (own_address, other_address) = (worker.address(), control_plane.address());
    let other_name = world.cloud(|cloud| cloud.instances[&control_plane.id].private_dns_name());
    for (name, address, why) in [
        (&*control_plane.id, &own_address, "is not the name of"),
        (&other_name, &own_address, "is not the name of"),
        ("kubernetes.default.svc", &own_address, "is not the name of"),
        (&worker.id, &other_address, "is not a primary address of"),
    ] {
        let refusal = refusal(&worker, &request(name, address)).await;
        assert!(
            refusal.as_ref().is_some_and(|refusal| refusal.contains(why)),
            "{refusal:?}"
        );
    }
    let own = request(&worker.id, &own_address);
    let without_key = Request {
        public_key: "none".into(),
        ..own.clone()
    };
    assert!(refusal(&worker, &without_key).await.unwrap().contains("public key"));
    assert_eq!(refusal(&worker, &own).await, None);
    for posing_as in [asker("nodes", &control_plane.id), asker("control-plane", &worker.id)] {
        let denied = posing_as.ask(&worker.ports(), &store(), &own).await.unwrap_err();
        assert_eq!(denied.code(), Code::StoreDenied);
    }
}

async fn an_instance_that_does_not_run_gets_nothing(world: World) {
    let [_control_plane, _] = cluster(&world).await;
    let worker = world.worker();
    let set_state = |state| world.cloud(|cloud| cloud.instances.get_mut(&worker.id).unwrap().state = state);
    set_state("stopping");
    worker.comes_to_name(Code::JoinRefused, &["is stopping"]).await;
    set_state("running");
    worker.converges().await;
}

async fn no_control_plane_answers(world: World) {
    world.manage(&example::with_one_member()).await;
    let worker = world.worker();
    worker.names(Code::JoinUnanswered, &["join/requests/"]).await;
    let _control_plane = world.member('a');
    worker.converges().await;
}

async fn a_request_that_s3_fails_to_serve_is_not_refused(world: World) {
    let _nodes = cluster(&world).await;
    for (status, code) in [(503, "SlowDown"), (500, "InternalError")] {
        world.cloud(|cloud| {
            _ = cloud
                .faults
                .refuse("s3:GetObject", status, code, "later")
                .on("join/requests")
        });
        let worker = world.worker();
        sleep(secs(60)).await;
        let answer = asker("nodes", &worker.id).answer(&worker.ports(), &store()).await;
        assert_eq!(answer.unwrap(), None);
        world.cloud(|cloud| cloud.faults.clear());
        worker.converges().await;
    }
}

async fn a_request_that_cannot_be_read_is_refused_alone(world: World) {
    let _nodes = cluster(&world).await;
    let [odd, usual] = [world.worker(), world.worker()];
    let key = request_key("nodes", &asker("nodes", &odd.id).arn);
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("s3:GetObject", 400, "InvalidRequest", "it has a key of its own")
            .on(&key)
    });
    odd.comes_to_name(Code::JoinRefused, &["cannot be read"]).await;
    usual.converges().await;
}

/// S3 answers 403 for a request that another control plane has removed, and only a listing shows that it is gone.
async fn an_answered_request_is_not_taken_for_an_unreadable_one(world: World) {
    let [control_plane, worker] = cluster(&world).await;
    let (answered, ports) = (asker("nodes", &worker.id), control_plane.ports());
    assert_eq!(answered.contents(&ports, &store()).await.unwrap(), None);
    for (status, code) in [
        (503, "SlowDown"),
        (500, "InternalError"),
        (403, "RequestTimeTooSkewed"),
        (400, "InvalidRequest"),
    ] {
        world.cloud(|cloud| _ = cloud.faults.refuse("s3:ListBucket", status, code, "later"));
        let read = answered.contents(&ports, &store()).await;
        assert!(read.is_err(), "{code}: {read:?}");
        world.cloud(|cloud| cloud.faults.clear());
    }
}

async fn certificates_are_renewed_under_a_ready_node(world: World) {
    let [_control_plane, worker] = cluster(&world).await;
    let first = expiry(&worker);
    worker.pause(None).await.unwrap();
    world.cloud(|cloud| cloud.faults.calls.clear());
    world.with(|state| state.clock_step = secs(250 * 86_400));
    worker.until(secs(300), "a renewal", |_| expiry(&worker) > first).await;
    worker.resume().await.unwrap();
    worker.converges().await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("systemd:Restart")), 0);
}

async fn a_renewal_that_fails_leaves_the_node_ready(world: World) {
    let [_control_plane, worker] = cluster(&world).await;
    let first = expiry(&worker);
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("s3:PutObject", 403, "AccessDenied", "no")
            .on("join/requests")
    });
    world.with(|state| state.clock_step = secs(250 * 86_400));
    worker
        .comes_to_name(Code::StoreDenied, &["join/requests", "still good"])
        .await;
    assert!(worker.is_ready());
    heals(&world, &worker).await;
    worker.until(secs(120), "a renewal", |_| expiry(&worker) > first).await;
}

async fn kubelets_files_are_lost(world: World) {
    let [_control_plane, worker] = cluster(&world).await;
    for path in [
        CLIENT_CERTIFICATE,
        paths::CLUSTER_CA,
        "/var/lib/kubelet/pki/kubelet-client-own.key",
    ] {
        worker.machine(|machine| machine.write(path, ""));
        sleep(secs(60)).await;
        worker.converges().await;
        assert!(worker.machine(|machine| machine.text(path)).unwrap().contains("BEGIN"));
    }
}

async fn the_auto_approval_comes_back(world: World) {
    let _nodes = cluster(&world).await;
    world.with(|state| {
        state
            .cluster
            .objects
            .insert(AUTO_APPROVAL.into(), serde_json::json!({}))
    });
    sleep(secs(120)).await;
    assert!(world.with(|state| !state.cluster.objects.contains_key(AUTO_APPROVAL)));
}

async fn the_agents_own_rights_are_deleted(world: World) {
    let [control_plane, _] = cluster(&world).await;
    let bindings = || {
        world.with(|state| {
            Vec::from_iter(
                state
                    .cluster
                    .objects
                    .keys()
                    .filter(|path| path.contains("rolebindings"))
                    .cloned(),
            )
        })
    };
    let before = bindings();
    world.with(|state| state.cluster.objects.retain(|path, _| !before.contains(path)));
    sleep(secs(180)).await;
    control_plane.converges().await;
    // The administrators' binding is theirs to delete.
    let expected = before.iter().filter(|path| !path.ends_with("kubeadm:cluster-admins"));
    assert_eq!(bindings(), Vec::from_iter(expected.cloned()));
    assert_eq!(bindings().len() + 1, before.len());
}

async fn a_worker_has_an_older_policy(world: World) {
    let _nodes = cluster(&world).await;
    give_released_policy(&world, "nodes");
    let worker = world.worker();
    worker.names(Code::PolicyOutdated, &["agent iam-policy"]).await;
    world.cloud(|cloud| cloud.iam.given.clear());
    worker.converges().await;
}

/// The referee watches for that. The clone's agent is late, as it is behind a slow metadata service.
async fn a_clone_never_runs_kubelet_as_the_original(world: World) {
    for original in &cluster(&world).await {
        let mut clone = world.clone_of(original, 'b');
        clone.kill_agent();
        for _ in 0..10 {
            clone.ports().disks.mounts().await.unwrap();
            sleep(secs(1)).await;
        }
        assert!(!clone.machine(|machine| machine.is_up("kubelet.service")));
    }
}

async fn what_terminated_instances_leave_in_the_store_is_deleted(world: World) {
    let [_control_plane, worker] = cluster(&world).await;
    let (id, staying) = (worker.id.clone(), world.worker());
    staying.converges().await;
    sleep(secs(20)).await;
    let objects_of = |id: &str| world.cloud(|cloud| cloud.objects.keys().filter(|key| key.contains(id)).count());
    assert_eq!([objects_of(&id), objects_of(&staying.id)], [2, 2]);
    worker.terminate();
    sleep(secs(4 * 3600)).await;
    assert_eq!([objects_of(&id), objects_of(&staying.id)], [0, 2]);
}
