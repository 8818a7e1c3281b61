//! The value types of a group's files, units, binaries and disks. In an error, advice follows the last semicolon.

use super::cluster::{HostName, require};
use crate::store_layout::StoreUrl;
use agent_ports::checked_string;
use agent_ports::names::{VolumeId, is_word};
use serde::Deserialize;
use url::Url;

checked_string!(
    /// Nothing in it needs quoting in a unit, and it leads nowhere but where it says.
    PlainPath,
    |text| {
        let is_plain = |part: &str| {
            let has_plain_letters = part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@+:".contains(c));
            has_plain_letters && !matches!(part, "" | "." | "..") && part.len() <= 200
        };
        let path = text.trim_end_matches('/');
        let valid = path.len() <= 1024 && path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain));
        require(valid, path, "a plain path; begin it with /, and use only letters, digits and - _ . @ + :")
    }
);

checked_string!(UnitName, |text| {
    let is_known = [".service", ".timer", ".socket", ".path", ".slice"]
        .iter()
        .any(|kind| text.ends_with(kind));
    require(
        is_known && is_word(text, "-_.@", 200),
        text,
        "a unit's name; write it in quotes, like \"hello.service\"",
    )
});

checked_string!(ProgramName, |text| require(
    is_word(text, "-_.", 64),
    text,
    "a file name; write it like \"kubelet\""
));

checked_string!(SecretName, |text| require(
    is_word(text, "-_.", 64),
    text,
    "a secret's name; write it like \"mirror-login\""
));

checked_string!(VariableName, |text| {
    let is_plain = text
        .chars()
        .all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let valid = is_plain && text.starts_with(|first: char| !first.is_ascii_digit());
    require(valid, text, "a variable's name; write it like \"GOGC\"")
});

checked_string!(HookName, |text| {
    let valid = (1..=255).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_/".contains(c));
    require(valid, text, "a lifecycle hook's name; use letters, digits, -, _ or /")
});

checked_string!(Sha256, |text| {
    let hash = text.trim_start_matches("sha256:").to_ascii_lowercase();
    let valid = hash.len() == 64 && hash.chars().all(|c| c.is_ascii_hexdigit());
    require(valid, &hash, "a SHA-256 hash; write its 64 hexadecimal digits")
});

checked_string!(
    /// A host with its port, or containerd's `_default` for all.
    Registry,
    |text| match text {
        "*" | "_default" => Ok("_default".into()),
        _ => require(is_word(text, "-.:", 253), &text.to_ascii_lowercase(), "a registry; write it like \"docker.io\""),
    }
);

/// Errors do not quote it, since it may hold a password.
fn web_address(text: &str, schemes: &[&str], may_log_in: bool) -> Option<Url> {
    let url = Url::parse(text).ok().filter(|_| !text.contains(char::is_control))?;
    let has_host = url.host_str()?.trim_matches(['[', ']']).parse::<HostName>().is_ok();
    let logs_in = !url.username().is_empty() || url.password().is_some();
    (has_host && schemes.contains(&url.scheme()) && (may_log_in || !logs_in)).then_some(url)
}

checked_string!(MirrorUrl, |text| {
    let url = web_address(text, &["http", "https"], false).filter(|url| url.query().is_none());
    let complaint = "this is not a mirror's address; write it like \"https://mirror.example.com\", with no password";
    Ok(url.ok_or(complaint)?.as_str().trim_end_matches('/').into())
});

checked_string!(ProxyUrl, |text| {
    let url = web_address(text, &["http", "https"], true).filter(|url| url.path() == "/" && url.query().is_none());
    let complaint = "this is not a proxy's address; write it like \"http://proxy.example.com:3128\"";
    Ok(url
        .filter(|url| url.fragment().is_none())
        .ok_or(complaint)?
        .as_str()
        .trim_end_matches('/')
        .into())
});

checked_string!(NoProxy, |text| {
    let valid = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/*".contains(c));
    require(
        valid,
        &text.to_ascii_lowercase(),
        "a host, a domain or a CIDR; write each as an element of its own",
    )
});

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub enum Download {
    Web(String),
    S3 { bucket: String, key: String },
}

impl TryFrom<String> for Download {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match (web_address(text.trim(), &["https"], false), text.parse()) {
            (Some(url), _) => Ok(Self::Web(url.into())),
            (None, Ok(StoreUrl::S3 { bucket, prefix })) if !prefix.is_empty() => Ok(Self::S3 {
                bucket,
                key: prefix.trim_end_matches('/').into(),
            }),
            _ => Err(
                "this is no address to download; write https://HOST/PATH with no password, or s3://BUCKET/KEY".into(),
            ),
        }
    }
}

impl std::fmt::Display for Download {
    /// Without a query, which may hold a signature.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Web(url) => f.write_str(agent_ports::without_query(url)),
            Self::S3 { bucket, key } => write!(f, "s3://{bucket}/{key}"),
        }
    }
}

/// `vol-…`, or a tag as `key=value`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Selector {
    Id(VolumeId),
    Tag(String, String),
}

impl TryFrom<String> for Selector {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        // EC2's filters and IAM take other characters for patterns.
        let is_plain = |part: &str| {
            !part.is_empty()
                && part
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || " +-=._:/@".contains(c))
        };
        match text.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
            Some((key, value)) if is_plain(key) && is_plain(value) => Ok(Self::Tag(key.into(), value.into())),
            _ => text.parse().map(Self::Id).map_err(|_| {
                format!("{text:?} selects no volume; write an id like \"vol-0123456789abcdef0\" or a tag like \"role=cache\"")
            }),
        }
    }
}

impl std::fmt::Display for Selector {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Id(id) => id.fmt(f),
            Self::Tag(key, value) => write!(f, "{key}={value}"),
        }
    }
}

/// In a string, since `644` and `0o644` are different numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Mode(pub u32);

impl TryFrom<toml::Value> for Mode {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let mode = value
            .as_str()
            .and_then(|text| u32::from_str_radix(text.trim(), 8).ok())
            .filter(|mode| *mode <= 0o777);
        mode.map(Self)
            .ok_or("this is not a file's mode; write it in quotes, like \"0644\"")
    }
}

agent_ports::written_as_text!(Download, Mode, Selector);
