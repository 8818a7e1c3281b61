//! A person's AWS credentials and region.

use crate::{Ran, agent_with};
use agent_sim::example;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};

/// An EC2 with no volumes. It passes on each request's `authorization`, which names the access key and the region.
fn empty_ec2() -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let mut lines = BufReader::new(&stream).lines().map_while(Result::ok);
            sender
                .send(lines.find(|line| line.starts_with("authorization")).unwrap())
                .ok();
            let body = "<DescribeVolumesResponse><volumeSet/></DescribeVolumesResponse>";
            write!(
                &stream,
                "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                body.len()
            )
            .ok();
            lines.for_each(drop);
        }
    });
    (url, receiver)
}

fn status(home: &Path, store: &str, environment: &[(&str, &str)]) -> Ran {
    let usual = [
        ("HOME", home.to_str().unwrap()),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_REGION", "eu-west-3"),
    ];
    agent_with(
        &[&usual, environment].concat(),
        &["cluster", "status", "--store", store],
        "",
    )
}

fn local_store(home: &Path) -> String {
    fs::write(home.join("cluster.toml"), example::CONFIG).unwrap();
    format!("file://{}", home.display())
}

#[test]
fn missing_credentials_get_one_short_line_that_leads_with_the_fix() {
    let home = tempfile::tempdir().unwrap();
    let line = "no usable AWS credentials: run `aws login` or `aws sso login`, or set AWS_PROFILE\n";
    let ran = status(home.path(), "s3://state", &[]);
    assert_eq!((ran.code, ran.err), (1, format!("error: {line}")));
    let ran = status(home.path(), &local_store(home.path()), &[]);
    assert!(ran.out.contains(line), "{}", ran.out);
}

#[test]
fn the_session_of_aws_login_is_used() {
    const SESSION: &str = "arn:aws:iam::123456789012:user/ada";
    let home = tempfile::tempdir().unwrap();
    let cache = home.path().join(".aws/login/cache");
    fs::create_dir_all(&cache).unwrap();
    fs::write(
        home.path().join(".aws/config"),
        format!("[default]\nlogin_session = {SESSION}\n"),
    )
    .unwrap();
    let logged_out = status(home.path(), "s3://state", &[]).err;
    assert!(
        logged_out.contains("login/cache") && logged_out.len() < 320,
        "{logged_out}"
    );

    let session = serde_json::json!({
        "accessToken": {
            "accessKeyId": "LOGGEDIN",
            "secretAccessKey": "test",
            "sessionToken": "test",
            "accountId": "123456789012",
            "expiresAt": "2999-01-01T00:00:00Z",
        },
        "refreshToken": "unused",
        "clientId": "unused",
        "dpopKey": "unused",
    });
    let name = format!("{}.json", agent_model::text::sha256_hex(SESSION));
    fs::write(cache.join(name), session.to_string()).unwrap();
    let (url, signatures) = empty_ec2();
    let ran = status(home.path(), &local_store(home.path()), &[("AWS_ENDPOINT_URL", &url)]);
    let signature = signatures.try_recv().unwrap_or_default();
    assert!(signature.contains("Credential=LOGGEDIN/"), "{}", ran.out);
}

#[test]
fn cluster_status_looks_in_the_usual_region_until_a_node_reports() {
    let home = tempfile::tempdir().unwrap();
    let store = local_store(home.path());
    let (url, signatures) = empty_ec2();
    let environment = [
        ("AWS_ENDPOINT_URL", &*url),
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
    ];
    let ran = status(home.path(), &store, &environment);
    assert!(ran.out.contains("eu-west-3 has none"), "{}", ran.out);
    let asked_only_in = |region: &str| {
        let signatures = Vec::from_iter(signatures.try_iter());
        !signatures.is_empty() && signatures.iter().all(|signature| signature.contains(region))
    };
    assert!(asked_only_in("/eu-west-3/ec2/"));

    let report = agent_sim::simulate(1, async |world| world.worker().converges().await);
    fs::create_dir(home.path().join("status")).unwrap();
    fs::write(
        home.path().join("status/i-0123.json"),
        serde_json::to_vec(&report).unwrap(),
    )
    .unwrap();
    status(home.path(), &store, &environment);
    assert!(asked_only_in("/us-west-2/ec2/"));
}
