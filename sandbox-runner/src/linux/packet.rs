//! Sends whole messages, with open descriptors attached, between this crate's processes.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv, recvmsg, sendmsg, socketpair,
};

use crate::protocol::MAX_PORT_FORWARDS as MAX_DESCRIPTORS;

const MAX_BYTES: usize = 32 * 1024;

pub(crate) struct Packet {
    pub(crate) bytes: Vec<u8>,
    pub(crate) descriptors: Vec<OwnedFd>,
}

pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Sends one packet. `bytes` must not be empty, because the other end takes an empty read for a
/// closed socket.
pub(crate) fn send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    assert!(
        attached.push(SendAncillaryMessage::ScmRights(descriptors)),
        "too many descriptors for one packet"
    );
    retry_on_intr(|| {
        sendmsg(
            &socket,
            &[IoSlice::new(bytes)],
            &mut attached,
            SendFlags::NOSIGNAL,
        )
    })?;
    Ok(())
}

/// Waits for a packet. Returns `None` once the other end is gone.
pub(crate) fn receive(socket: impl AsFd) -> Option<Packet> {
    // The buffer is no larger than the packet, since each page touched after a fork is copied.
    let peek = || recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC);
    let (_, length) = retry_on_intr(peek).ok()?;
    let mut bytes = vec![0; length.min(MAX_BYTES)];
    let (_, descriptors) = receive_into(socket, &mut bytes).ok()?;
    Some(Packet { bytes, descriptors })
}

pub(crate) fn receive_into(
    socket: impl AsFd,
    bytes: &mut [u8],
) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(bytes)];
    let length =
        retry_on_intr(|| recvmsg(&socket, buffers, &mut attached, RecvFlags::CMSG_CLOEXEC))?.bytes;
    let mut descriptors = Vec::new();
    for message in attached.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            descriptors.extend(received);
        }
    }
    if length == 0 {
        Err(io::ErrorKind::UnexpectedEof.into())
    } else {
        Ok((length, descriptors))
    }
}
