//! Frames a message as a fixed number of parts, each after its length, so that payloads travel
//! unescaped.

pub(crate) fn join<const N: usize>(parts: [&[u8]; N]) -> Vec<u8> {
    let mut message = Vec::with_capacity(
        parts
            .iter()
            .map(|part| size_of::<usize>() + part.len())
            .sum(),
    );
    for part in parts {
        message.extend_from_slice(&part.len().to_le_bytes());
        message.extend_from_slice(part);
    }
    message
}

/// Returns the parts of the first message and the bytes after it, or `None` while it is incomplete.
pub(crate) fn split<const N: usize>(mut bytes: &[u8]) -> Option<([&[u8]; N], &[u8])> {
    let mut parts = [&[][..]; N];
    for part in &mut parts {
        let (length, rest) = bytes.split_first_chunk()?;
        (*part, bytes) = rest.split_at_checked(usize::from_le_bytes(*length))?;
    }
    Some((parts, bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_whole_or_absent() {
        let message = join([b"one", b"", b"three"]);
        for length in 0..message.len() {
            assert_eq!(split::<3>(&message[..length]), None);
        }
        let followed = [&message[..], b"next"].concat();
        assert_eq!(
            split(&followed),
            Some(([&b"one"[..], b"", b"three"], &b"next"[..]))
        );
    }
}
