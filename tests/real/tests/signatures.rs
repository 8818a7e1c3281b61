//! The agent's proofs of identity, beside those of AWS's own signer for Python, which comes with moto.

use agent_aws::Aws;
use agent_ports::Sts;
use anyhow::{Result, ensure};
use reqwest::Url;
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

const SECONDS: u64 = 1_800_000_000;
/// With each character that real ones have and a URL escapes.
const KEYS: [&str; 3] = ["ASIAEXAMPLE", "se/cr+et", "ses/si+on=="];

fn parts(url: &str) -> Result<(Option<String>, BTreeMap<String, String>)> {
    let url = Url::parse(url.trim())?;
    Ok((
        url.host_str().map(String::from),
        url.query_pairs().into_owned().collect(),
    ))
}

#[tokio::test]
async fn a_token_for_eks_is_signed_as_botocore_signs_it() -> Result<()> {
    let Some(moto) = agent_real_tests::moto_program()? else {
        return Ok(());
    };
    let aws = Aws::at_in_session("http://127.0.0.1:1", KEYS[0], KEYS[1], Some(KEYS[2]));
    for region in ["us-west-2", "cn-north-1", "us-gov-west-1"] {
        let mut signer = Command::new(Path::new(&moto).with_file_name("python"));
        signer.env_clear().env("AWS_EC2_METADATA_DISABLED", "true");
        signer.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/eks_token.py"));
        let theirs = signer
            .args([&SECONDS.to_string(), region, "Demo_1"])
            .args(KEYS)
            .output()?;
        ensure!(theirs.status.success(), "{}", String::from_utf8_lossy(&theirs.stderr));
        let ours = aws
            .signed_url(
                region,
                ("x-k8s-aws-id", "Demo_1"),
                UNIX_EPOCH + Duration::from_secs(SECONDS),
            )
            .await?;
        let ours = parts(ours.expose())?;
        assert_eq!(ours, parts(str::from_utf8(&theirs.stdout)?)?);
        assert_eq!(ours.1["X-Amz-Signature"].len(), 64);
    }
    Ok(())
}

/// kops-controller 1.28 and 1.29 refuse a proof whose headers lack it.
#[tokio::test]
async fn a_proof_for_kops_gives_the_length_of_its_body() -> Result<()> {
    let aws = Aws::at_in_session("http://127.0.0.1:1", KEYS[0], KEYS[1], Some(KEYS[2]));
    let headers = aws
        .signed_headers("us-west-2", ("x-kops-request-sha", "abc"), UNIX_EPOCH)
        .await?;
    let length = headers
        .iter()
        .find(|(name, _)| name == "content-length")
        .map(|(_, value)| value.expose());
    assert_eq!(length, Some("43"));
    Ok(())
}
