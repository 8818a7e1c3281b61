//! The adapters that ship, against moto and against servers that misbehave.

use agent_aws::Aws;
use agent_core::fault::{Kind, Step};
use agent_core::names::{DnsName, InstanceId, VolumeId, ZoneId};
use agent_core::ports::{Bucket, Change, Condition, Ec2, Metadata, OtherInstance, RecordSet, Route53, S3};
use agent_host::Imds;
use agent_real_tests::{Moto, serve};
use anyhow::{Context, Error, Result};
use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, put};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

const REGION: &str = "us-east-1";

/// One server for all three, since moto is slow to start.
#[tokio::test]
async fn moto_understands_every_call() -> Result<()> {
    let Some(moto) = Moto::start().await? else { return Ok(()) };
    let aws = Aws::at(&moto.url, "test", "test");
    objects(&moto, &aws).await?;
    volumes(&moto, &aws).await?;
    records(&moto, &aws).await
}

async fn objects(moto: &Moto, aws: &Aws) -> Result<()> {
    moto.send("s3", "PUT", "/state", "").await?;
    let bucket = Bucket { region: REGION, name: "state", kms_key: Some("arn:aws:kms:us-east-1:123456789012:key/1") };
    let get = async |key| S3::get(aws, bucket, key).await;
    assert!(get("a/b c").await?.is_none());
    assert!(aws.put(bucket, "a/b c", b"\x00\xff", Condition::Absent).await?);
    let first = get("a/b c").await?.context("it is not there")?;
    assert_eq!(first.bytes, b"\x00\xff");
    let (unchanged, mut written) = (Condition::Unchanged(&first.version), Vec::new());
    for (key, condition) in
        [("a/b c", Condition::Absent), ("a/b c", unchanged), ("a/b c", unchanged), ("gone", unchanged)]
    {
        written.push(aws.put(bucket, key, b"second", condition).await?);
    }
    assert_eq!(written, [false, true, false, false]);

    let directory = tempfile::tempdir()?;
    let [from, to] = ["from", "to"].map(|name| directory.path().join(name).display().to_string());
    std::fs::write(&from, vec![7; 5 << 20])?;
    aws.upload(bucket, "large", &from).await?;
    aws.download(bucket, "large", &to).await?;
    assert!(std::fs::read(&to)? == std::fs::read(&from)? && get("large").await.is_err());
    assert_eq!(aws.list(bucket, "a/").await?, ["a/b c"]);
    aws.delete(bucket, "large").await?;
    assert_eq!(aws.list(bucket, "").await?, ["a/b c"]);
    let missing_bucket = S3::get(aws, Bucket { name: "nowhere", ..bucket }, "key").await.err().map(|fault| fault.code);
    assert_eq!(missing_bucket.as_deref(), Some("NoSuchBucket"), "a missing bucket is not a missing key");
    Ok(())
}

async fn volumes(moto: &Moto, aws: &Aws) -> Result<()> {
    let create = async |query: &str, element| {
        moto.create("ec2", "/", &format!("Version=2016-11-15&Action={query}"), element).await
    };
    let instance = create(
        "RunInstances&ImageId=ami-12c6146b&MinCount=1&MaxCount=1&Placement.AvailabilityZone=us-east-1a",
        "instanceId",
    );
    let instance: InstanceId = instance.await?.parse().map_err(Error::msg)?;
    let new_volume = "CreateVolume&Size=1&AvailabilityZone=us-east-1a&Encrypted=true";
    let id: VolumeId = create(new_volume, "volumeId").await?.parse().map_err(Error::msg)?;
    create(new_volume, "volumeId").await?;

    let key = ["kubernetes.io/cluster/demo".to_owned()];
    aws.tag(REGION, &id, &key[0], "owned").await?;
    aws.attach(REGION, &id, &instance, "/dev/xvdca").await?;
    let [volume] = &aws.volumes(REGION, &key).await?[..] else { anyhow::bail!("the filter matches the wrong volumes") };
    assert_eq!(
        (&volume.id, &*volume.zone, &*volume.state, &*volume.tags[&key[0]]),
        (&id, "us-east-1a", "in-use", "owned")
    );
    assert!(volume.snapshot.is_none() && volume.kms_key.is_some() && !volume.multi_attach);
    assert_eq!(volume.attachment_to(&instance).map(|it| (&*it.device, &*it.state)), Some(("/dev/xvdca", "attached")));
    aws.detach(REGION, &id, &instance).await?;
    assert_eq!(aws.volumes(REGION, &key).await?[0].holder(), None);
    let unknown = aws.attach(REGION, &"vol-0bad".parse().map_err(Error::msg)?, &instance, "/dev/xvdcb").await.err();
    assert_eq!(unknown.map(|fault| (fault.kind, fault.code)), Some((Kind::Rejected, "InvalidVolume.NotFound".into())));
    routes(moto, aws, &instance).await
}

async fn routes(moto: &Moto, aws: &Aws, id: &InstanceId) -> Result<()> {
    let found = aws.instances(REGION, &[id.clone(), "i-0bad".parse().map_err(Error::msg)?]).await?;
    let [OtherInstance { interface: Some(interface), addresses, state, .. }] = &found[..] else {
        anyhow::bail!("{found:?}")
    };
    assert_eq!((addresses.len(), state.as_str(), aws.checks_addresses(REGION, id).await?), (1, "running", true));
    aws.stop_checking_addresses(REGION, id).await?;
    assert!(!aws.checks_addresses(REGION, id).await?);

    let vpc = moto.create("ec2", "/", "Version=2016-11-15&Action=DescribeVpcs", "vpcId").await?;
    let tags = "TagSpecification.1.ResourceType=route-table&TagSpecification.1.Tag.1.Key=ours&TagSpecification.1.Tag.1.Value=x";
    let table = moto
        .create("ec2", "/", &format!("Version=2016-11-15&Action=CreateRouteTable&VpcId={vpc}&{tags}"), "routeTableId")
        .await?;
    let range = "100.96.0.0/24".parse()?;
    let target = async || -> Result<Vec<Option<String>>> {
        let routes = aws.route_tables(REGION, "ours").await?.into_iter().flat_map(|table| table.routes);
        Ok(routes.filter(|route| route.destination == range).map(|route| route.interface).collect())
    };
    aws.create_route(REGION, &table, range, interface).await?;
    assert_eq!(target().await?, [Some(interface.clone())]);
    aws.delete_route(REGION, &table, range).await?;
    assert_eq!(target().await?, []);
    Ok(())
}

async fn records(moto: &Moto, aws: &Aws) -> Result<()> {
    let request = "<CreateHostedZoneRequest xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\">\
                   <Name>example.com</Name><CallerReference>1</CallerReference></CreateHostedZoneRequest>";
    let id: ZoneId =
        moto.create("route53", "/2013-04-01/hostedzone", request, "Id").await?.parse().map_err(Error::msg)?;
    let name = |text: &str| text.parse::<DnsName>().map_err(Error::msg);
    assert_eq!(
        aws.zones_named(REGION, &name("example.com")?).await?.iter().map(|zone| &zone.id).collect::<Vec<_>>(),
        [&id]
    );
    let zone = aws.zone(REGION, &id).await?;
    assert_eq!((&*zone.name, zone.private, zone.name_servers.len()), ("example.com", false, 4));

    let set = |name: &str, kind: &str, value: &str| RecordSet {
        name: name.into(),
        kind: kind.into(),
        ttl: 60,
        values: vec![value.into()],
        multivalue: None,
        routing: None,
    };
    let (old, new, mark) = (
        set("a.example.com", "A", "192.0.2.1"),
        set("a.example.com", "A", "192.0.2.2"),
        set("a.example.com", "TXT", "\"x\""),
    );
    let neighbour = set("b.example.com", "A", "192.0.2.3");
    let change = aws.change(REGION, &id, &[old.clone(), mark.clone(), neighbour].map(Change::Create)).await?;
    assert!(aws.is_in_sync(REGION, &change).await?);
    aws.change(REGION, &id, &[Change::Delete(old), Change::Create(new.clone())]).await?;
    assert_eq!(aws.records(REGION, &id, &name("a.example.com")?).await?, [new, mark]);
    let shared = ["x", "y"]
        .map(|owner| RecordSet { multivalue: Some(owner.into()), ..set("api.example.com", "A", "192.0.2.4") });
    aws.change(REGION, &id, &shared.clone().map(Change::Create)).await?;
    assert_eq!(aws.records(REGION, &id, &name("api.example.com")?).await?, shared);
    Ok(())
}

#[tokio::test]
async fn a_failed_call_is_made_once_and_names_its_cause() -> Result<()> {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let throttle = async move || {
        counter.fetch_add(1, Ordering::Relaxed);
        let body = "<Response><Errors><Error><Code>RequestLimitExceeded</Code><Message>Slow</Message></Error></Errors>\
                    <RequestID>req-7</RequestID></Response>";
        (StatusCode::SERVICE_UNAVAILABLE, body)
    };
    let url = serve(Router::new().fallback(throttle)).await?;
    let fault = Aws::at(&url, "test", "test").volumes(REGION, &[]).await.unwrap_err();
    assert_eq!(
        (fault.kind, &*fault.call, fault.request_id.as_deref()),
        (Kind::Throttled, "ec2:DescribeVolumes", Some("req-7"))
    );
    assert_eq!(calls.load(Ordering::Relaxed), 1, "the SDK retried");

    // A socket that is bound and does not listen refuses connections, and keeps its port from others.
    let closed = tokio::net::TcpSocket::new_v4()?;
    closed.bind("127.0.0.1:0".parse()?)?;
    for (url, step) in
        [(url.replace("http:", "https:"), Step::Tls), (format!("http://{}", closed.local_addr()?), Step::Tcp)]
    {
        let fault = Aws::at(&url, "test", "test").volumes(REGION, &[]).await.unwrap_err();
        assert_eq!(fault.kind, Kind::Unreachable { host: url.rsplit('/').next().unwrap().into(), step }, "{fault}");
    }
    Ok(())
}

#[tokio::test]
async fn metadata_client_renews_its_token_and_keeps_bytes() -> Result<()> {
    let tokens = Arc::new(AtomicUsize::new(0));
    let user_data = async |headers: HeaderMap| match headers["x-aws-ec2-metadata-token"].as_bytes() {
        b"token-1" => Ok(&b"\x1f\x8b\xff"[..]),
        _ => Err(StatusCode::UNAUTHORIZED),
    };
    let routes = Router::new()
        .route("/latest/api/token", put(async move || format!("token-{}", tokens.fetch_add(1, Ordering::Relaxed))))
        .route("/latest/user-data", get(user_data))
        .route("/latest/busy", get(async || StatusCode::SERVICE_UNAVAILABLE));
    let imds = Imds::new(&serve(routes).await?)?;
    assert!(imds.get("user-data").await.is_err(), "the first token has expired");
    assert_eq!(imds.get("user-data").await?, Some(b"\x1f\x8b\xff".into()));
    assert_eq!(imds.get("meta-data/ipv6").await?, None);
    assert_eq!(imds.get("busy").await.unwrap_err().kind, Kind::Throttled);
    assert!(imds.time().await? > std::time::UNIX_EPOCH);

    let switched_off = Imds::new(&serve(Router::new().fallback(async || StatusCode::FORBIDDEN)).await?)?;
    assert!(switched_off.get("user-data").await.unwrap_err().message.contains("switched off"));
    Ok(())
}
