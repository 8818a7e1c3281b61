//! The lab's network, and the names in it.

/// The API server, and AWS on port 4566.
pub const GATEWAY: &str = "172.20.0.1";
/// The VPC's caching resolver.
pub const RESOLVER: &str = "172.20.0.2";
/// The root zone and the parent of the cluster's zone.
pub const PARENT_SERVER: &str = "172.20.0.3";
/// Route 53's name servers.
pub const ROUTE53_SERVER: &str = "172.20.0.4";
pub const METADATA: &str = "169.254.169.254";
pub const GATEWAY_6: &str = "2001:db8::1";
pub const METADATA_6: &str = "fd00:ec2::254";
pub const BRIDGE: &str = "vpc";
pub const MTU: u32 = 9001;
pub const KOPS_CLUSTER: &str = "minimal.example.com";

/// A server on the internet, for which the lab has one under the same names.
pub struct Site {
    pub names: &'static [&'static str],
    pub address: &'static str,
}

pub const PUBLIC_REGISTRY: Site = Site {
    names: &["registry.k8s.io"],
    address: "172.20.0.5",
};
pub const PRIVATE_REGISTRY: Site = Site {
    names: &["123456789012.dkr.ecr.us-west-2.amazonaws.com"],
    address: "172.20.0.6",
};
/// Where a bake gets its packages and programs.
pub const DOWNLOADS: Site = Site {
    names: &[
        "deb.debian.org",
        "dl.k8s.io",
        "github.com",
        "artifacts.k8s.io",
        "s3.amazonaws.com",
    ],
    address: "172.20.0.7",
};
pub const SITES: [Site; 3] = [PUBLIC_REGISTRY, PRIVATE_REGISTRY, DOWNLOADS];
