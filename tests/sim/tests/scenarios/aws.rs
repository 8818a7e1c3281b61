//! Reaching AWS, and being allowed in.

use crate::prelude::*;
use agent_sim::cloud::ROLE;

scenarios!(
    metadata_is_switched_off,
    instance_tags_and_imdsv1_are_not_needed,
    no_instance_profile,
    private_subnet_has_no_route,
    worker_needs_neither_ec2_nor_route53,
    bucket_policy_denies,
    kms_key_denies,
    missing_object_looks_like_a_denial,
    token_not_uploaded_yet,
    unreadable_store_never_means_unused,
    missing_permission,
    throttled_for_ten_minutes,
    clock_is_wrong,
    attachment_limit,
);

async fn metadata_is_switched_off(world: World) {
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("metadata:", 403, "Forbidden", "the metadata service is switched off")
    });
    let node = world.worker();
    node.names(Code::MetadataUnreachable, &["switched off", "--http-endpoint enabled"])
        .await;
    heals(&world, &node).await;
}

/// The hop limit does not matter either: the agent runs on the host, one hop from the service.
async fn instance_tags_and_imdsv1_are_not_needed(world: World) {
    let node = world.member('a');
    assert_eq!(
        world.cloud(|cloud| cloud.instances[&node.id].metadata("meta-data/tags/instance")),
        None
    );
    node.converges().await;
    assert!(world.cloud(|cloud| cloud.faults.calls.iter().all(|call| !call.target.contains("tags/"))));
}

async fn no_instance_profile(world: World) {
    let node = world.worker();
    let set_role = |has_role| world.cloud(|cloud| cloud.instances.get_mut(&node.id).unwrap().has_role = has_role);
    set_role(false);
    node.names(Code::NoCredentials, &["associate-iam-instance-profile"])
        .await;
    set_role(true);
    node.converges().await;
}

async fn private_subnet_has_no_route(world: World) {
    for (service, host, zone) in [
        ("s3:", "s3.us-west-2", 'a'),
        ("ec2:", "ec2.us-west-2", 'b'),
        ("route53:", "route53", 'c'),
    ] {
        for step in [Step::Dns, Step::Tcp, Step::Tls, Step::Reply] {
            world.cloud(|cloud| _ = cloud.faults.inject(service, Effect::Drop(step)));
            let node = world.member(zone);
            node.names(
                Code::EndpointUnreachable,
                &[&format!("host: {host}.amazonaws.com"), &format!("step: {step}")],
            )
            .await;
            heals(&world, &node).await;
            node.terminate();
        }
    }
}

async fn worker_needs_neither_ec2_nor_route53(world: World) {
    world.cloud(|cloud| cloud.edit_config("[cni]", "[cni]\nroutes = false"));
    world.worker().converges().await;
    let read = world.cloud(|cloud| {
        cloud
            .faults
            .calls
            .iter()
            .filter(|call| call.is_aws() && !call.is_report() && call.action != "s3:ListBucket")
            .map(|call| call.target.clone())
            .collect::<Vec<_>>()
    });
    let allowed = [
        "cluster.toml",
        "pki/ca.crt",
        "join/token",
        "rollout/order.json",
        "rollout/gates/nodes.json",
    ]
    .map(|key| format!("arn:aws:s3:::example-state/demo/{key}"));
    assert_eq!(std::collections::BTreeSet::from_iter(read), allowed.into());
}

async fn s3_refuses(world: &World, message: &str, code: Code, evidence: &[&str]) {
    world.cloud(|cloud| _ = cloud.faults.refuse("s3:GetObject", 403, "AccessDenied", message));
    let node = world.member('a');
    node.names(
        code,
        &[
            evidence,
            &["s3://example-state/demo/cluster.toml", "request id: req-0001", ROLE],
        ]
        .concat(),
    )
    .await;
    assert_eq!(world.cloud(|cloud| cloud.faults.changes().len()), 0);
    heals(world, &node).await;
}

async fn bucket_policy_denies(world: World) {
    let statement = r#""Action": "s3:GetObject", "Resource": "arn:aws:s3:::example-state/demo/cluster.toml""#;
    s3_refuses(
        &world,
        "Access Denied",
        Code::StoreDenied,
        &[statement, "may not exist"],
    )
    .await;
}

async fn kms_key_denies(world: World) {
    let message =
        "The ciphertext refers to a customer master key that does not exist, or you are not allowed to access.";
    s3_refuses(&world, message, Code::StoreKeyDenied, &["kms:Decrypt"]).await;
}

async fn missing_object_looks_like_a_denial(world: World) {
    let message =
        "User: the role is not authorized to perform: s3:ListBucket on resource: \"arn:aws:s3:::example-state\"";
    s3_refuses(&world, message, Code::StoreObjectMissing, &["seems not to exist"]).await;
}

async fn token_not_uploaded_yet(world: World) {
    world.cloud(|cloud| cloud.unstore("join/token"));
    let node = world.worker();
    node.names(
        Code::StoreObjectMissing,
        &["demo/join/token seems not to exist", "agent cluster token"],
    )
    .await;
    world.cloud(|cloud| cloud.store("join/token", example::TOKEN));
    node.converges().await;
}

async fn unreadable_store_never_means_unused(world: World) {
    world.cloud(|cloud| {
        cloud
            .faults
            .refuse("s3:GetObject", 403, "AccessDenied", "Access Denied")
            .on("/volumes/");
        cloud
            .iam
            .withheld
            .insert(("control-plane".into(), "s3:ListBucket".into()));
    });
    let node = world.member('a');
    node.comes_to_name(Code::StoreDenied, &["/volumes/vol-"]).await;
    assert_eq!(world.cloud(|cloud| cloud.faults.count("disks:Format")), 0);
    world.cloud(|cloud| cloud.iam.withheld.clear());
    heals(&world, &node).await;
}

async fn missing_permission(world: World) {
    for (action, resource, zone) in [
        ("ec2:AttachVolume", "arn:aws:ec2:us-west-2:*:instance/*", 'a'),
        ("ec2:CreateTags", "arn:aws:ec2:us-west-2:*:volume/vol-", 'b'),
        (
            "route53:ChangeResourceRecordSets",
            "arn:aws:route53:::hostedzone/Z0LAB",
            'c',
        ),
    ] {
        world.cloud(|cloud| {
            _ = cloud
                .faults
                .refuse(action, 403, "UnauthorizedOperation", "You are not authorized")
        });
        let node = world.member(zone);
        node.names(
            Code::PermissionDenied,
            &[&format!(r#""Action": "{action}", "Resource": "{resource}"#), ROLE],
        )
        .await;
        heals(&world, &node).await;
    }
}

async fn throttled_for_ten_minutes(world: World) {
    world.cloud(|cloud| {
        _ = cloud.faults.refuse(
            "ec2:AttachVolume",
            503,
            "RequestLimitExceeded",
            "Request limit exceeded.",
        )
    });
    let node = world.member('a');
    node.names(Code::AwsThrottled, &["ec2:AttachVolume"]).await;
    sleep(secs(600)).await;
    assert!(
        (10..50).contains(&world.cloud(|cloud| cloud.faults.count("ec2:AttachVolume"))),
        "it neither hammers nor gives up"
    );
    heals(&world, &node).await;
}

async fn clock_is_wrong(world: World) {
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("s3:", 403, "RequestTimeTooSkewed", "The difference is too large.")
    });
    let node = world.worker();
    node.names(Code::ClockWrong, &["RequestTimeTooSkewed"]).await;
    heals(&world, &node).await;
}

async fn attachment_limit(world: World) {
    world.cloud(|cloud| {
        _ = cloud
            .faults
            .refuse("ec2:AttachVolume", 400, "AttachmentLimitExceeded", "too many")
    });
    let node = world.member('a');
    node.names(Code::AwsError, &["ec2:AttachVolume", "AttachmentLimitExceeded"])
        .await;
    heals(&world, &node).await;
}
