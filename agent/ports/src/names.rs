//! Strings that were checked once. Each is safe in a path, a unit file, a command line and a DNS name.

use serde::{Deserialize, Serialize};
use std::{fmt, net::IpAddr, str::FromStr};

/// Gives a type the JSON Schema of any string. The agent forgives case and blanks, which no pattern could say.
#[macro_export]
macro_rules! written_as_text {
    ($($name:ty),*) => {$(
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }
            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": "string" })
            }
        }
    )*};
}

/// Defines a string type that exists only if `$check` accepts it, in the form that `$check` returns.
#[macro_export]
macro_rules! checked_string {
    ($(#[$doc:meta])* $name:ident, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        $crate::written_as_text!($name);

        impl std::str::FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                let check: fn(&str) -> Result<String, String> = $check;
                check(text.trim()).map(Self)
            }
        }
        impl TryFrom<String> for $name {
            type Error = String;
            fn try_from(text: String) -> Result<Self, String> {
                text.parse()
            }
        }
        impl std::ops::Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

/// Whether `text` is letters, digits and `punctuation`, and begins and ends with a letter or digit.
pub fn is_word(text: &str, punctuation: &str, longest: usize) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || punctuation.contains(c))
}

/// The address that is `offset` past the start of a range, if the range has it.
pub fn nth_address(range: ipnet::IpNet, offset: u8) -> Option<IpAddr> {
    let address = match range.network() {
        IpAddr::V4(first) => IpAddr::V4(first.to_bits().checked_add(offset.into())?.into()),
        IpAddr::V6(first) => IpAddr::V6(first.to_bits().checked_add(offset.into())?.into()),
    };
    range.contains(&address).then_some(address)
}

fn aws_id(text: &str, prefix: &str) -> Result<String, String> {
    match text.strip_prefix(prefix) {
        Some(rest) if is_word(rest, "", 32) => Ok(text.into()),
        _ => Err(format!("{text:?} is not an id of the form {prefix}0123456789abcdef0")),
    }
}

checked_string!(InstanceId, |text| aws_id(text, "i-"));
checked_string!(VolumeId, |text| aws_id(text, "vol-"));

checked_string!(
    /// A hosted zone's id, without the `/hostedzone/` that Route 53 and ARNs put before it.
    ZoneId,
    |text| match text.rsplit_once("hostedzone/").map_or(text, |(_, id)| id) {
        id if is_word(id, "", 32) => Ok(id.to_ascii_uppercase()),
        _ => Err(format!("{text:?} is not a hosted zone id; write it like \"Z0123456789ABCDEFGHIJ\"")),
    }
);

checked_string!(
    /// One DNS label, in lower case.
    Label,
    |text| if is_word(text, "-", 63) {
        Ok(text.to_ascii_lowercase())
    } else {
        Err(format!("{text:?} is not a valid name; use at most 63 letters, digits and inner hyphens"))
    }
);

checked_string!(
    /// A domain name, in lower case and with no final dot.
    DnsName,
    |text| match text.strip_suffix('.').unwrap_or(text) {
        name if name.len() <= 253 && name.split('.').all(|label| is_word(label, "-", 63)) => {
            Ok(name.to_ascii_lowercase())
        }
        _ => Err(format!("{text:?} is not a domain name; use letters, digits and inner hyphens between dots")),
    }
);

checked_string!(
    /// The name of a group, in lower case.
    GroupName,
    |text| if is_word(text, "-_.", 128) {
        Ok(text.to_ascii_lowercase())
    } else {
        Err(format!("{text:?} is not a group name; use letters, digits, and -, _ or . between them"))
    }
);

impl VolumeId {
    /// The serial number that the volume's NVMe controller reports.
    pub fn serial(&self) -> String {
        self.replace('-', "")
    }
}

impl DnsName {
    pub fn is_within(&self, zone: &str) -> bool {
        self.strip_suffix(zone)
            .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    pub fn parent(&self) -> Option<Self> {
        self.split_once('.').map(|(_, parent)| Self(parent.into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// The first version in what a program prints for `--version`.
    pub fn find(output: &str) -> Option<Self> {
        output.split_whitespace().find_map(|word| word.parse().ok())
    }
}

impl FromStr for Version {
    type Err = String;

    /// Ignores a leading `v`, and suffixes such as `-eks-1234` and `~ds1`.
    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .trim()
            .trim_start_matches(['v', 'V'])
            .split(['-', '+', '~'])
            .next()
            .unwrap_or_default();
        match numbers
            .split('.')
            .map(str::parse)
            .collect::<Result<Vec<u32>, _>>()
            .as_deref()
        {
            Ok(&[major, minor, patch]) => Ok(Self { major, minor, patch }),
            _ => Err(format!(
                "{text:?} is not a version; write all three numbers, like \"1.34.3\""
            )),
        }
    }
}

impl TryFrom<String> for Version {
    type Error = String;
    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.to_string()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

written_as_text!(Version);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_normalised() {
        assert_eq!(&*"Prod.Example.COM.".parse::<DnsName>().unwrap(), "prod.example.com");
        assert_eq!(&*"/hostedzone/Z12AB".parse::<ZoneId>().unwrap(), "Z12AB");
        for bad in ["", "a..b", "a b", "-a.b", "a/../b", "a\nb", "é.com"] {
            assert!(bad.parse::<DnsName>().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_zone_contains_whole_labels_only() {
        let name: DnsName = "a.myexample.com".parse().unwrap();
        assert!(name.is_within("myexample.com"));
        assert!(!name.is_within("example.com"));
    }

    #[test]
    fn versions_are_found_in_what_programs_print() {
        let debian = "containerd github.com/containerd/containerd 1.7.24~ds1 1.7.24~ds1-6";
        assert_eq!(Version::find(debian), Some(Version::new(1, 7, 24)));
        assert_eq!(
            Version::find("containerd github.com/containerd/containerd/v2 v2.1.4"),
            Some(Version::new(2, 1, 4))
        );
        assert_eq!(
            Version::find("Kubernetes v1.34.3-eks-1a2b"),
            Some(Version::new(1, 34, 3))
        );
    }
}
