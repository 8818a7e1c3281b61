//! What each port promises, as one suite for each. The same suite runs against the simulated adapter and the real
//! one, so that the two cannot drift apart. A broken promise is a panic.

mod cloud;
mod machine;

pub use cloud::{Ec2Fixture, ec2, metadata, route53, s3, scaling};
pub use machine::{archive, disks, downloads, files, host, network, systemd};

use std::time::Duration;

/// Waits for something that happens in its own time.
async fn soon<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    for _ in 0..480 {
        if let Some(found) = look().await {
            return found;
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    panic!("{what} does not happen");
}
