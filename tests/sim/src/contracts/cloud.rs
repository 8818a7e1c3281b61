//! The ports to AWS.

use super::soon;
use agent_ports::fault::Kind;
use agent_ports::names::{DnsName, InstanceId, VolumeId};
use agent_ports::*;

pub async fn metadata(port: &dyn Metadata, instance: &str, user_data: &[u8]) {
    let document = port.get("dynamic/instance-identity/document").await.unwrap().unwrap();
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&document).unwrap()["instanceId"],
        instance
    );
    assert_eq!(port.get("user-data").await.unwrap().unwrap(), user_data);
    assert_eq!(port.get("meta-data/no-such-item").await, Ok(None));
    assert!(port.time().await.unwrap() > std::time::UNIX_EPOCH + crate::secs(1_700_000_000));
}

/// The bucket exists and is empty. `directory` is for files.
pub async fn s3(port: &dyn S3, bucket: Bucket<'_>, files: &dyn Files, directory: &str) {
    let get = async |key| port.get(bucket, key).await;
    assert!(get("a/b c").await.unwrap().is_none());
    assert_eq!(
        port.put(bucket, "a/b c", b"\x00\xff", Condition::Absent).await,
        Ok(true)
    );
    let first = get("a/b c").await.unwrap().unwrap();
    assert_eq!(first.bytes, b"\x00\xff");
    let unchanged = Condition::Unchanged(&first.version);
    let tries = [
        ("a/b c", Condition::Absent, false),
        ("a/b c", unchanged, true),
        ("a/b c", unchanged, false),
    ];
    for (key, condition, holds) in tries.into_iter().chain([("gone", unchanged, false)]) {
        assert_eq!(
            port.put(bucket, key, b"second", condition).await,
            Ok(holds),
            "{key}: {condition:?}"
        );
    }

    let ([from, to], large) = (
        ["from", "to"].map(|name| format!("{directory}/{name}")),
        vec![7; 5 << 20],
    );
    files.write(&from, &Content::private(&large[..1 << 20])).await.unwrap();
    port.upload(bucket, "file", &from).await.unwrap();
    port.download(bucket, "file", &to).await.unwrap();
    assert_eq!(files.read(&to).await, files.read(&from).await);
    assert_eq!(port.download(bucket, "gone", &to).await.unwrap_err().code, "NoSuchKey");
    assert_eq!(port.put(bucket, "large", &large, Condition::Always).await, Ok(true));
    assert!(get("large").await.err().unwrap().message.contains("limit of 4 MiB"));
    port.download(bucket, "large", &to).await.unwrap();

    assert_eq!(port.list(bucket, "a/").await.unwrap(), ["a/b c"]);
    for key in ["large", "file", "file"] {
        port.delete(bucket, key).await.unwrap();
    }
    assert_eq!(port.list(bucket, "").await.unwrap(), ["a/b c"]);
}

pub struct Ec2Fixture<'a> {
    pub region: &'a str,
    pub instance: InstanceId,
    /// Free, untagged, and in the instance's zone.
    pub volume: VolumeId,
    /// The key of a tag that one route table has.
    pub table_tag: &'a str,
}

pub async fn ec2(
    port: &dyn Ec2,
    Ec2Fixture {
        region,
        instance,
        volume,
        table_tag,
    }: Ec2Fixture<'_>,
) {
    let key = ["kubernetes.io/cluster/contract".to_owned()];
    let described = async || port.volumes(region, &key).await.unwrap();
    assert_eq!(described().await, []);
    port.tag(region, &volume, &key[0], "owned").await.unwrap();
    port.attach(region, &volume, &instance, "/dev/xvdca").await.unwrap();
    let is_attached = |it: &Volume| it.attachment_to(&instance).is_some_and(|at| at.state == "attached");
    let found = soon("the attach", async || described().await.pop().filter(is_attached)).await;
    assert_eq!(
        (&found.id, &*found.state, &*found.tags[&key[0]]),
        (&volume, "in-use", "owned")
    );
    assert_eq!(
        (&*found.attachments[0].device, &found.zone),
        ("/dev/xvdca", &format!("{region}a"))
    );
    assert!(found.snapshot.is_none() && !found.multi_attach && described().await.len() == 1);
    assert_eq!(
        port.volume(region, &volume).await.unwrap().map(|it| it.tags),
        Some(found.tags)
    );
    assert_eq!(port.volume(region, &"vol-0bad".parse().unwrap()).await, Ok(None));
    assert_eq!(
        port.network_limits(region, "m5.large").await,
        Ok(NetworkLimits {
            interfaces: 3,
            ipv4_per_interface: 10
        })
    );
    port.detach(region, &volume, &instance).await.unwrap();
    let found = soon("the detach", async || {
        described().await.pop().filter(|it| it.holder().is_none())
    })
    .await;
    assert_eq!(found.state, "available");
    let unknown = port
        .attach(region, &"vol-0bad".parse().unwrap(), &instance, "/dev/xvdcb")
        .await
        .unwrap_err();
    assert_eq!(
        (unknown.kind, &*unknown.code),
        (Kind::Rejected, "InvalidVolume.NotFound")
    );

    let found = port
        .instances(region, &[instance.clone(), "i-0bad".parse().unwrap()])
        .await
        .unwrap();
    let [
        OtherInstance {
            interface: Some(interface),
            addresses,
            state,
            ..
        },
    ] = &found[..]
    else {
        panic!("{found:?}")
    };
    assert_eq!(
        (
            addresses.len(),
            &**state,
            port.checks_addresses(region, &instance).await
        ),
        (1, "running", Ok(true))
    );
    port.stop_checking_addresses(region, &instance).await.unwrap();
    assert_eq!(port.checks_addresses(region, &instance).await, Ok(false));

    let range = "100.96.0.0/24".parse().unwrap();
    let table = async || port.route_tables(region, table_tag).await.unwrap().pop().unwrap();
    let target = async || {
        table()
            .await
            .routes
            .into_iter()
            .find(|it| it.destination == range)
            .map(|it| it.interface)
    };
    port.create_route(region, &table().await.id, range, interface)
        .await
        .unwrap();
    assert_eq!(target().await, Some(Some(interface.clone())));
    port.delete_route(region, &table().await.id, range).await.unwrap();
    assert_eq!(target().await, None);
    assert_eq!(port.route_tables(region, "no-such-tag").await, Ok(Vec::new()));
    new_volume(port, region).await;
}

/// moto ignores the token, so only the simulation makes one volume of two calls.
async fn new_volume(port: &dyn Ec2, region: &str) {
    let wanted = NewVolume {
        zone: format!("{region}b"),
        capacity: Capacity {
            kind: "gp3".into(),
            gib: 33,
            iops: Some(4000),
            throughput: Some(200),
        },
        kms_key: "alias/aws/ebs".into(),
        tags: ["stays", "goes"].map(|key| (key.into(), "a/a,b".into())).into(),
    };
    let id = port.create_volume(region, &wanted, "token").await.unwrap();
    // The second time, the tag is gone.
    for _ in 0..2 {
        port.untag(region, &id, "goes").await.unwrap();
    }
    let made = port.volume(region, &id).await.unwrap().unwrap();
    assert_eq!((made.zone, made.capacity), (wanted.zone, wanted.capacity));
    assert_eq!(Vec::from_iter(made.tags.keys()), ["stays"]);
}

/// `member` is in service in the group `demo`. moto has no hooks to complete, so only guests show those calls.
pub async fn scaling(port: &dyn AutoScaling, region: &str, member: &InstanceId) {
    assert_eq!(
        port.instance(region, member).await,
        Ok(Some(Scaled {
            group: "demo".into(),
            state: "InService".into()
        }))
    );
    assert_eq!(port.instance(region, &"i-0bad".parse().unwrap()).await, Ok(None));
    port.terminate(region, member).await.unwrap();
    let afterwards = port.instance(region, member).await.unwrap();
    assert!(afterwards.is_none_or(|scaled| scaled.state.starts_with("Terminat")));
}

/// The account has one zone of this name, which is public.
pub async fn route53(port: &dyn Route53, region: &str, zone: &str) {
    let name = |prefix: &str| format!("{prefix}{zone}").parse::<DnsName>().unwrap();
    let [listed] = &port.zones_named(region, &name("")).await.unwrap()[..] else {
        panic!("there is not one zone")
    };
    let (id, found) = (&listed.id, port.zone(region, &listed.id).await.unwrap());
    assert_eq!(
        (&*found.name, found.private, found.name_servers.is_empty()),
        (zone, false, false)
    );
    assert_eq!(
        *listed,
        Zone {
            name_servers: Vec::new(),
            vpcs: Vec::new(),
            ..found
        }
    );
    assert_eq!(port.zones_named(region, &name("no-such.")).await, Ok(Vec::new()));
    assert_eq!(
        port.zone(region, &"Z0NOSUCH".parse().unwrap()).await.unwrap_err().code,
        "NoSuchHostedZone"
    );

    let set = |prefix: &str, kind: &str, value: &str| RecordSet {
        name: name(prefix).to_string(),
        kind: kind.into(),
        ttl: 60,
        values: vec![value.into()],
        multivalue: None,
        routing: None,
    };
    let change = async |changes: &[RecordChange]| {
        let change = port.change(region, id, changes).await.unwrap();
        soon("the sync", async || {
            port.is_in_sync(region, &change).await.unwrap().then_some(())
        })
        .await;
    };
    let (old, new, mark) = (
        set("a.", "A", "192.0.2.1"),
        set("a.", "A", "192.0.2.2"),
        set("a.", "TXT", "\"x\""),
    );
    change(&[old.clone(), mark.clone(), set("b.", "A", "192.0.2.3")].map(RecordChange::Create)).await;
    change(&[RecordChange::Delete(old), RecordChange::Create(new.clone())]).await;
    assert_eq!(
        port.records(region, id, &name("a.")).await.unwrap(),
        [new.clone(), mark]
    );
    assert_eq!(
        port.change(region, id, &[RecordChange::Create(new)])
            .await
            .unwrap_err()
            .code,
        "InvalidChangeBatch"
    );
    let shared = ["x", "y"].map(|owner| RecordSet {
        multivalue: Some(owner.into()),
        ..set("api.", "A", "192.0.2.4")
    });
    change(&shared.clone().map(RecordChange::Create)).await;
    assert_eq!(port.records(region, id, &name("api.")).await.unwrap(), shared);
    assert_eq!(port.records(region, id, &name("none.")).await.unwrap(), []);
}
