//! The kernel's own news of disks, which needs no udev.

use nix::sys::socket::{AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use tokio::io::{Interest, unix::AsyncFd};

pub struct DiskEvents(AsyncFd<OwnedFd>);

impl DiskEvents {
    pub fn open() -> io::Result<Self> {
        const FROM_THE_KERNEL: u32 = 1;
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let socket = socket(
            AddressFamily::Netlink,
            SockType::Datagram,
            flags,
            SockProtocol::NetlinkKObjectUEvent,
        )?;
        bind(socket.as_raw_fd(), &NetlinkAddr::new(0, FROM_THE_KERNEL))?;
        // SAFETY: an `OwnedFd` is one open descriptor until it is dropped, and the `AsyncFd` now owns it.
        #[allow(unsafe_code)]
        let registered = unsafe { AsyncFd::register(socket) };
        Ok(Self(registered?))
    }

    /// Returns when a disk has come or gone, or when events were lost.
    pub async fn next(&self) -> io::Result<()> {
        let mut buffer = [0; 4096];
        loop {
            let receive = |socket: &OwnedFd| Ok(recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty())?);
            let length = match self.0.async_io(Interest::READABLE, receive).await {
                Err(error) if error.raw_os_error() == Some(nix::libc::ENOBUFS) => return Ok(()),
                other => other?,
            };
            let has = |field: &[u8]| buffer[..length].split(|byte| *byte == 0).any(|part| part == field);
            // Not "change": our own fsck causes one, and a damaged disk would then be checked in a tight loop.
            if has(b"SUBSYSTEM=block") && (has(b"ACTION=add") || has(b"ACTION=remove")) {
                return Ok(());
            }
        }
    }
}
