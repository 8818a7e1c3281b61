//! The adapters that ship, against moto and against servers that misbehave.

use agent_aws::Aws;
use agent_host::{Imds, LinuxDownloads, LinuxFiles, LinuxNetwork};
use agent_ports::fault::{Kind, Step};
use agent_ports::{Bucket, Condition, Ec2, Metadata, Network, S3};
use agent_real_tests::{Moto, serve};
use agent_sim::contracts::{self, Ec2Fixture};
use anyhow::{Error, Result};
use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, put};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::io::AsyncWriteExt;

const REGION: &str = "us-east-1";

/// One server for all, since moto is slow to start.
#[tokio::test]
async fn ports_to_aws_keep_their_contracts() -> Result<()> {
    let Some(moto) = Moto::start().await? else {
        return Ok(());
    };
    let (aws, directory) = (Aws::at(&moto.url, "test", "test"), tempfile::tempdir()?);
    moto.send("s3", "PUT", "/state", "").await?;
    let bucket = Bucket {
        region: REGION,
        name: "state",
        kms_key: Some("arn:aws:kms:us-east-1:123456789012:key/1"),
    };
    contracts::s3(&aws, bucket, &LinuxFiles, &directory.path().to_string_lossy()).await;
    let missing_bucket = S3::get(
        &aws,
        Bucket {
            name: "nowhere",
            ..bucket
        },
        "key",
    )
    .await
    .err()
    .map(|fault| fault.code);
    assert_eq!(
        missing_bucket.as_deref(),
        Some("NoSuchBucket"),
        "a missing bucket is not a missing key"
    );

    let keep_versions = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    moto.send("s3", "PUT", "/state?versioning", keep_versions).await?;
    aws.put(bucket, "pinned", b"first", Condition::Always).await?;
    let versions = moto.send("s3", "GET", "/state?versions&prefix=pinned", "").await?;
    let first = versions
        .split("<VersionId>")
        .nth(1)
        .and_then(|rest| rest.split('<').next())
        .unwrap_or_default();
    aws.put(bucket, "pinned", b"second", Condition::Always).await?;
    assert_eq!(
        aws.get_version(bucket, "pinned", first)
            .await?
            .map(|object| object.bytes),
        Some(b"first".into())
    );
    assert!(aws.get_version(bucket, "pinned", "no-such").await?.is_none());

    let create = async |query: &str, element| {
        moto.create("ec2", "/", &format!("Version=2016-11-15&Action={query}"), element)
            .await
    };
    let run = "RunInstances&ImageId=ami-12c6146b&MinCount=1&MaxCount=1&Placement.AvailabilityZone=us-east-1a";
    let instance = create(run, "instanceId").await?.parse().map_err(Error::msg)?;
    let volume = create(
        "CreateVolume&Size=1&AvailabilityZone=us-east-1a&Encrypted=true",
        "volumeId",
    )
    .await?;
    let tags = "TagSpecification.1.ResourceType=route-table&TagSpecification.1.Tag.1.Key=ours&TagSpecification.1.Tag.1.Value=x";
    create(
        &format!(
            "CreateRouteTable&VpcId={}&{tags}",
            create("DescribeVpcs", "vpcId").await?
        ),
        "routeTableId",
    )
    .await?;
    let volume = volume.parse().map_err(Error::msg)?;
    contracts::ec2(
        &aws,
        Ec2Fixture {
            region: REGION,
            instance,
            volume,
            table_tag: "ours",
        },
    )
    .await;
    assert!(
        aws.volumes(REGION, &["kubernetes.io/cluster/contract".into()]).await?[0]
            .kms_key
            .is_some()
    );

    let scale = async |query: &str| {
        moto.send(
            "autoscaling",
            "POST",
            "/",
            &format!("Version=2011-01-01&Action={query}"),
        )
        .await
    };
    scale("CreateLaunchConfiguration&LaunchConfigurationName=demo&ImageId=ami-12c6146b&InstanceType=m5.large").await?;
    let group = "AutoScalingGroupName=demo&LaunchConfigurationName=demo&MinSize=1&MaxSize=1&AvailabilityZones.member.1=us-east-1a";
    scale(&format!("CreateAutoScalingGroup&{group}")).await?;
    let member = moto
        .create(
            "autoscaling",
            "/",
            "Version=2011-01-01&Action=DescribeAutoScalingInstances",
            "InstanceId",
        )
        .await?;
    contracts::scaling(&aws, REGION, &member.parse().map_err(Error::msg)?).await;

    assert!(!agent_ports::Sts::user_id(&aws, REGION).await?.is_empty());

    let request = "<CreateHostedZoneRequest xmlns=\"https://route53.amazonaws.com/doc/2013-04-01/\">\
                   <Name>example.com</Name><CallerReference>1</CallerReference></CreateHostedZoneRequest>";
    moto.create("route53", "/2013-04-01/hostedzone", request, "Id").await?;
    contracts::route53(&aws, REGION, "example.com").await;
    Ok(())
}

#[tokio::test]
async fn files_keep_their_contract() -> Result<()> {
    let directory = tempfile::tempdir()?;
    contracts::files(&LinuxFiles, &directory.path().to_string_lossy()).await;
    Ok(())
}

#[tokio::test]
async fn downloads_keep_their_contract() -> Result<()> {
    let routes = Router::new()
        .route("/archive", get(async || axum::response::Redirect::temporary("/moved")))
        .route("/moved", get(async || contracts::archive()))
        .route("/program", get(async || "program"));
    let directory = tempfile::tempdir()?;
    contracts::downloads(
        &LinuxDownloads,
        &LinuxFiles,
        &serve(routes).await?,
        &directory.path().to_string_lossy(),
    )
    .await;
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
    for (url, step) in [
        (url.replace("http:", "https:"), Step::Tls),
        (format!("http://{}", closed.local_addr()?), Step::Tcp),
    ] {
        let fault = Aws::at(&url, "test", "test").volumes(REGION, &[]).await.unwrap_err();
        assert_eq!(
            fault.kind,
            Kind::Unreachable {
                host: url.rsplit('/').next().unwrap().into(),
                step
            },
            "{fault}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_local_request_says_which_step_failed() -> Result<()> {
    let closed = tokio::net::TcpSocket::new_v4()?;
    closed.bind("127.0.0.1:0".parse()?)?;
    let rude = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let hangs_up = rude.local_addr()?;
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = rude.accept().await {
            stream.shutdown().await.ok();
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok();
        }
    });
    for (url, step) in [
        (format!("https://{}", closed.local_addr()?), Step::Tcp),
        (serve(Router::new()).await?.replace("http:", "https:"), Step::Tls),
        (format!("https://{hangs_up}"), Step::Tls),
        (format!("http://{hangs_up}"), Step::Reply),
    ] {
        let fault = LinuxNetwork::default().get(&url).await.unwrap_err();
        let host = "127.0.0.1".into();
        assert_eq!(fault.kind, Kind::Unreachable { host, step }, "{fault}");
    }
    Ok(())
}

#[tokio::test]
async fn a_failed_download_from_s3_leaves_nothing_behind() -> Result<()> {
    let url = serve(Router::new().fallback(async || "snapshot")).await?;
    let directory = tempfile::tempdir()?;
    let in_the_way = directory.path().join("folder");
    std::fs::create_dir(&in_the_way)?;
    let bucket = Bucket {
        region: REGION,
        name: "state",
        kms_key: None,
    };
    let aws = Aws::at(&url, "test", "test");
    let fault = aws
        .download(bucket, "key", &in_the_way.to_string_lossy())
        .await
        .unwrap_err();
    assert_eq!((fault.kind, std::fs::read_dir(&directory)?.count()), (Kind::Local, 1));
    Ok(())
}

#[tokio::test]
async fn metadata_client_passes_a_dead_address_renews_its_token_and_keeps_bytes() -> Result<()> {
    let tokens = Arc::new(AtomicUsize::new(0));
    let user_data = async |headers: HeaderMap| match headers["x-aws-ec2-metadata-token"].as_bytes() {
        b"token-1" => Ok(&b"\x1f\x8b\xff"[..]),
        _ => Err(StatusCode::UNAUTHORIZED),
    };
    let routes = Router::new()
        .route(
            "/latest/api/token",
            put(async move || format!("token-{}", tokens.fetch_add(1, Ordering::Relaxed))),
        )
        .route("/latest/user-data", get(user_data))
        .route("/latest/busy", get(async || StatusCode::SERVICE_UNAVAILABLE));
    let silent = serve(Router::new().fallback(std::future::pending::<()>)).await?;
    let imds = Imds::new(&[&silent, &serve(routes).await?])?;
    assert!(imds.get("user-data").await.is_err(), "the first token has expired");
    assert_eq!(imds.get("user-data").await?, Some(b"\x1f\x8b\xff".into()));
    assert_eq!(imds.get("meta-data/ipv6").await?, None);
    assert_eq!(imds.get("busy").await.unwrap_err().kind, Kind::Throttled);
    assert!(imds.time().await? > std::time::UNIX_EPOCH);

    let switched_off = Imds::new(&[
        &serve(Router::new().fallback(async || StatusCode::FORBIDDEN)).await?,
        &serve(Router::new()).await?,
    ])?;
    assert!(
        switched_off
            .get("user-data")
            .await
            .unwrap_err()
            .message
            .contains("switched off")
    );
    Ok(())
}
