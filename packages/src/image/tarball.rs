//! Reads a tar stream, plain or compressed, within limits.

use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

use crate::tree;

const MAX_ENTRIES: u64 = 2_000_000;
/// The `tar` crate keeps long names and extended attributes in memory, however long they are.
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub(super) type Entry<'a, 'b> = tar::Entry<'a, &'b mut dyn Read>;

/// The bytes and entries that the layers of an image may still unpack to, in total.
pub(super) struct UnpackBudget {
    bytes: u64,
    entries: u64,
}

impl Default for UnpackBudget {
    fn default() -> Self {
        Self {
            bytes: tree::MAX_BYTES,
            entries: MAX_ENTRIES,
        }
    }
}

impl UnpackBudget {
    pub fn spend(&mut self, entries: u64, bytes: u64) -> io::Result<()> {
        let (Some(entries), Some(bytes)) = (
            self.entries.checked_sub(entries),
            self.bytes.checked_sub(bytes),
        ) else {
            let max_gib = tree::MAX_BYTES >> 30;
            return Err(io::Error::other(format!(
                "it unpacks to more than {MAX_ENTRIES} files or {max_gib} GiB"
            )));
        };
        *self = Self { bytes, entries };
        Ok(())
    }
}

pub(super) fn for_each_entry(
    source: impl Read,
    budget: &mut UnpackBudget,
    mut visit: impl FnMut(&mut Entry, &mut UnpackBudget) -> io::Result<()>,
) -> io::Result<()> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut stream = LimitedReader {
        inner: decompress(source)?,
        allowance: &allowance,
    };
    let mut archive = tar::Archive::new(&mut stream as &mut dyn Read);
    for entry in archive.entries()? {
        let mut entry = entry?;
        budget.spend(
            1,
            entry
                .size()
                .saturating_add(MAX_HEADER_BYTES - allowance.get()),
        )?;
        allowance.set(u64::MAX);
        visit(&mut entry, budget)?;
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// Detects the compression from the first bytes, because an archive does not say how its layers are
/// compressed.
fn decompress<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(64 << 10, source);
    Ok(match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(source)?)
        }
        _ => Box::new(source),
    })
}

struct LimitedReader<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("the header of a file is too long"))?);
        Ok(count)
    }
}
