//! What a scalar means to the two YAML 1.1 libraries that read user data. No Rust crate follows either.

use base64::prelude::*;
use regex_lite::Regex;
use serde_json::{Value, json};
use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// go-yaml 2, turned into JSON by `sigs.k8s.io/yaml`.
    Nodeadm,
    /// PyYAML's `safe_load`. Its dates and its numbers in base 60 stay text here, as no key that we read takes one.
    CloudInit,
}

/// JSON has no bytes, so cloud-init's `!!binary` becomes a map with this one key.
const BINARY_KEY: &str = "!!binary";

/// The bytes of a value that was tagged `!!binary`.
pub fn binary(value: &Value) -> Option<Vec<u8>> {
    decode_base64(value[BINARY_KEY].as_str()?)
}

fn decode_base64(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.split_whitespace().collect::<String>()).ok()
}

/// `tag` is one of YAML's own, without its `!!`. Errors do not quote the scalar, which may be a secret.
pub(super) fn tagged(text: &str, tag: &str, dialect: Dialect) -> Result<Value, String> {
    let has_type: fn(&Value) -> bool = match tag {
        "binary" => {
            let bytes = decode_base64(text).ok_or("a !!binary value is not base64")?;
            return Ok(match dialect {
                Dialect::Nodeadm => String::from_utf8_lossy(&bytes).into(),
                Dialect::CloudInit => json!({ BINARY_KEY: text }),
            });
        }
        "null" => Value::is_null,
        "bool" => Value::is_boolean,
        "int" | "float" => Value::is_number,
        _ => return Ok(text.into()),
    };
    Some(plain(text, dialect)?)
        .filter(has_type)
        .ok_or(format!("a !!{tag} value is of another type"))
}

/// A scalar with neither quotes nor a tag.
pub(super) fn plain(text: &str, dialect: Dialect) -> Result<Value, String> {
    let is_nodeadm = dialect == Dialect::Nodeadm;
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => true.into(),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => false.into(),
        "y" | "Y" if is_nodeadm => true.into(),
        "n" | "N" if is_nodeadm => false.into(),
        _ if is_nodeadm && is_not_finite(text) => return Err("JSON has no .inf or .nan; put it in quotes".into()),
        _ => number(text, dialect).unwrap_or_else(|| text.into()),
    })
}

fn is_not_finite(text: &str) -> bool {
    matches!(text.strip_prefix(['+', '-']).unwrap_or(text), ".inf" | ".Inf" | ".INF")
        || matches!(text, ".nan" | ".NaN" | ".NAN")
}

fn number(text: &str, dialect: Dialect) -> Option<Value> {
    static GO: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^[-+]?(0[xX][0-9a-fA-F]+|0[oObB]\d+|(\.\d+|\d+(\.\d*)?)([eE][-+]?\d+)?)$").ok());
    static PYTHON: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"^([-+]?(0x[0-9a-fA-F]+|0b[01]+|0[0-7]*|[1-9]\d*|\d+\.\d*([eE][-+]\d+)?)|\.\d+([eE][-+]\d+)?)$")
            .ok()
    });
    if !text.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let digits = text.replace('_', "");
    let forms = if dialect == Dialect::Nodeadm { &GO } else { &PYTHON };
    if !forms.as_ref()?.is_match(&digits) {
        return None;
    }
    integer(&digits).or_else(|| float(&digits))
}

/// A leading zero means octal.
fn integer(text: &str) -> Option<Value> {
    let magnitude = text.trim_start_matches(['+', '-']).to_ascii_lowercase();
    let bases = [("0x", 16), ("0b", 2), ("0o", 8), ("0", 8)];
    let prefixed = bases
        .into_iter()
        .find_map(|(prefix, base)| Some((magnitude.strip_prefix(prefix)?, base)));
    let (digits, base) = prefixed.unwrap_or((&magnitude, 10));
    let magnitude = u64::from_str_radix(digits, base).ok()?;
    if text.starts_with('-') {
        Some(0_i64.checked_sub_unsigned(magnitude)?.into())
    } else {
        Some(magnitude.into())
    }
}

/// Go writes a whole number without a point, so kubelet takes `1e2` for an integer.
fn float(text: &str) -> Option<Value> {
    const EXACT_UP_TO: f64 = (1_u64 << 53) as f64;
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite())?;
    Some(if number.fract() == 0.0 && number.abs() <= EXACT_UP_TO {
        (number as i64).into()
    } else {
        number.into()
    })
}

#[test]
fn plain_scalars_mean_what_each_library_makes_of_them() {
    let cases = [
        // As typed, for nodeadm, and for cloud-init.
        ("yes", json!(true), json!(true)),
        ("OFF", json!(false), json!(false)),
        ("n", json!(false), json!("n")),
        ("yEs", json!("yEs"), json!("yEs")),
        ("~", json!(null), json!(null)),
        ("0", json!(0), json!(0)),
        ("0644", json!(420), json!(420)),
        ("0o644", json!(420), json!("0o644")),
        ("08", json!(8), json!("08")),
        ("-0b11", json!(-3), json!(-3)),
        ("0x1F", json!(31), json!(31)),
        ("1_000", json!(1000), json!(1000)),
        ("_1", json!("_1"), json!("_1")),
        ("1e3", json!(1000), json!("1e3")),
        ("1.5", json!(1.5), json!(1.5)),
        ("1e999", json!("1e999"), json!("1e999")),
        ("1.2.3", json!("1.2.3"), json!("1.2.3")),
        ("--v=2", json!("--v=2"), json!("--v=2")),
    ];
    for (text, for_nodeadm, for_cloud_init) in cases {
        assert_eq!(plain(text, Dialect::Nodeadm), Ok(for_nodeadm), "{text}");
        assert_eq!(plain(text, Dialect::CloudInit), Ok(for_cloud_init), "{text}");
    }
    assert!(plain("-.inf", Dialect::Nodeadm).is_err());
}
