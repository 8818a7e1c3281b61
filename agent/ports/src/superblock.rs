//! Finds what is left of data after its primary signature is gone. blkid looks only at the primary.
//!
//! A new volume may hold random bytes, so every test here demands at least 32 bits of agreement.

use crate::Signature;
use std::collections::BTreeSet;
use uuid::Uuid;

/// The size and alignment of each read.
pub const BLOCK: u64 = 4096;
const MIB: u64 = 1 << 20;
/// EBS would split a longer read anyway, and its buffer would be most of the agent's heap.
const LONGEST_READ: u64 = 256 << 10;

/// The blocks of a disk of `size` bytes that [`recognise`] should see, as `(offset, length)`.
pub fn sites(size: u64) -> Vec<(u64, u64)> {
    let size = size / BLOCK * BLOCK;
    // Reading both ends whole also proves that blkid's "nothing found" was not a read error.
    let edge = size.min(4 * MIB);
    let mut offsets = BTreeSet::from([64 * MIB]); // The first btrfs mirror.
    for block_size in [1024, 2048, 4096] {
        let first_block = u64::from(block_size == 1024);
        offsets.extend([1, 3, 5, 7, 9, 25, 27].map(|group| (first_block + group * 8 * block_size) * block_size));
    }
    // XFS repeats its superblock in each allocation group. A grown volume keeps its old group size,
    // and volumes come in whole GiB, so with the default four groups that is a multiple of 256 MiB.
    offsets.extend([2, 4, 8, 16, 32].map(|groups| size / groups));
    offsets.extend((1..=256).map(|step| step * 256 * MIB));
    let inner = offsets
        .into_iter()
        .map(|offset| offset / BLOCK * BLOCK)
        .filter(|at| (edge..size - edge).contains(at));
    let pieces = |start| {
        (0..edge)
            .step_by(LONGEST_READ as usize)
            .map(move |at| (start + at, LONGEST_READ.min(edge - at)))
    };
    pieces(0)
        .chain(pieces(size - edge))
        .chain(inner.map(|offset| (offset, BLOCK)))
        .collect()
}

/// What the bytes read from one site show.
pub fn recognise(bytes: &[u8]) -> Vec<Signature> {
    let mut found: Vec<Signature> = bytes.chunks_exact(512).filter_map(sector).collect();
    found.dedup();
    found
}

/// Whether a disk begins with an XFS superblock that has `sb_inprogress` set. mkfs.xfs clears that last.
/// ext4 needs no such test, since mke2fs writes its primary superblock last.
pub fn is_unfinished(first_bytes: &[u8]) -> bool {
    first_bytes.starts_with(b"XFSB") && first_bytes.get(126) == Some(&1)
}

fn sector(bytes: &[u8]) -> Option<Signature> {
    let has = |at: usize, magic: &[u8]| bytes.get(at..at + magic.len()) == Some(magic);
    let uuid = |at: usize| Uuid::from_slice(bytes.get(at..at + 16)?).ok();
    let small = |at: usize, most: u8| bytes.get(at).is_some_and(|low| *low <= most) && has(at + 1, &[0, 0, 0]);
    let (kind, uuid) = match () {
        // ext's magic has only 16 bits, so its block size and revision must be plausible too.
        () if has(0x38, &[0x53, 0xef]) && small(0x18, 6) && small(0x4c, 1) => ("ext4", uuid(0x68)),
        () if has(0, b"XFSB\0") => ("xfs", uuid(32)),
        () if has(0, b"XAGF\0\0\0\x01") => ("xfs", uuid(64)),
        () if has(0, b"EFI PART") => ("gpt", None),
        () if has(0, b"LUKS\xba\xbe") || has(0, b"SKUL\xba\xbe") => ("crypto_LUKS", None),
        () if has(0, b"LABELONE") => ("LVM2_member", None),
        () if has(0x40, b"_BHRfS_M") => ("btrfs", None),
        () => return None,
    };
    Some(Signature {
        kind: kind.into(),
        uuid,
        label: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sites_are_aligned_and_on_the_disk() {
        for size in [0, 4096, 5 * MIB + 512, 1 << 30, 1 << 44] {
            for (offset, length) in sites(size) {
                assert!(
                    offset % BLOCK == 0 && length % BLOCK == 0 && offset + length <= size,
                    "{size}: {offset}"
                );
            }
        }
        assert!(sites(1 << 30).contains(&(128 * MIB, BLOCK)), "ext4's first backup");
    }

    #[test]
    fn both_ends_are_read_whole_in_short_pieces() {
        for size in [BLOCK, MIB + BLOCK, 5 * MIB, 1 << 30] {
            let sites = sites(size);
            assert!(sites.iter().all(|(_, length)| *length <= LONGEST_READ));
            let is_read = |at: u64| {
                sites
                    .iter()
                    .any(|(offset, length)| (*offset..offset + length).contains(&at))
            };
            let mut blocks = (0..size.min(4 * MIB)).step_by(BLOCK as usize);
            assert!(blocks.all(|at| is_read(at) && is_read(size - 1 - at)), "{size}");
        }
    }

    #[test]
    fn noise_is_nothing_even_with_the_short_magic() {
        let mut noise = vec![0; 8 << 20];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for sector in noise.chunks_exact_mut(512) {
            sector[0x38..0x3a].copy_from_slice(&[0x53, 0xef]);
        }
        assert_eq!(recognise(&noise), []);
    }
}
