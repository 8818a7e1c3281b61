//! Removing gzip and base64 from user data, within a limit.

use super::USER_DATA;
use agent_model::problem::Problem;
use agent_model::text;
use base64::prelude::*;
use std::io::Read;

/// EC2 allows 16 KB of user data. These bound what it may unpack to, all parts together.
const LARGEST: usize = 1 << 20;
const DEEPEST: usize = 4;

/// How much may still be unpacked.
pub struct UnpackBudget(usize);

impl Default for UnpackBudget {
    fn default() -> Self {
        Self(LARGEST)
    }
}

impl UnpackBudget {
    pub fn check(&self) -> Result<(), Problem> {
        if self.0 > 0 {
            Ok(())
        } else {
            Err(Problem::new(USER_DATA, "it unpacks to more than the limit of 1 MiB"))
        }
    }

    fn take(&mut self, bytes: usize) -> Result<(), Problem> {
        self.0 = self.0.saturating_sub(bytes);
        self.check()
    }

    /// Removes layers of gzip and base64. Neither TOML nor MIME nor YAML is valid base64.
    pub fn unpack(&mut self, packed: &[u8]) -> Result<Vec<u8>, Problem> {
        if packed.len() > LARGEST {
            self.take(packed.len())?;
        }
        let mut bytes = packed.to_vec();
        for _ in 0..=DEEPEST {
            let letters = text::decode(&bytes).map(|text| text.split_whitespace().collect::<String>());
            bytes = match letters.map(|letters| BASE64_STANDARD.decode(letters)) {
                _ if bytes.starts_with(&[0x1f, 0x8b]) => self.gunzip(&bytes)?,
                Ok(Ok(decoded)) if !decoded.is_empty() => decoded,
                _ => return Ok(bytes),
            };
        }
        Err(Problem::new(
            USER_DATA,
            format!("it is past the limit of {DEEPEST} layers of gzip and base64"),
        ))
    }

    pub fn gunzip(&mut self, bytes: &[u8]) -> Result<Vec<u8>, Problem> {
        let mut plain = Vec::new();
        let read = flate2::read::MultiGzDecoder::new(bytes)
            .take(self.0 as u64)
            .read_to_end(&mut plain);
        self.take(plain.len())?;
        read.map(|_| plain)
            .map_err(|error| Problem::new(USER_DATA, format!("its gzip stream is damaged: {error}")))
    }
}
