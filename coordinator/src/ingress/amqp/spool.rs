//! Keeps the bodies of large deliveries on disk while they wait, so that the deliveries behind them
//! can be read.
//!
//! The broker still owns them, since they are not acknowledged. The files are unnamed, and each is
//! deleted when its last body is dropped.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Weak};

use toolbus_infra::crypto::vault::Vault;

const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub(crate) struct Spool {
    file: Weak<File>,
    end: u64,
}

pub(crate) struct Spooled {
    file: Arc<File>,
    offset: u64,
    sealed_bytes: usize,
}

impl Spool {
    pub(crate) fn put(&mut self, vault: &Vault, body: &[u8]) -> io::Result<Spooled> {
        let file = match self.file.upgrade().filter(|_| self.end < MAX_FILE_BYTES) {
            Some(file) => file,
            None => {
                let file = Arc::new(tempfile::tempfile()?);
                *self = Self {
                    file: Arc::downgrade(&file),
                    end: 0,
                };
                file
            }
        };
        let offset = self.end;
        let sealed = vault.seal(&context(offset), body.to_vec());
        file.write_all_at(&sealed, offset)?;
        self.end += sealed.len() as u64;
        Ok(Spooled {
            file,
            offset,
            sealed_bytes: sealed.len(),
        })
    }
}

impl Spooled {
    pub(crate) fn read(self, vault: &Vault) -> io::Result<Vec<u8>> {
        let mut sealed = vec![0; self.sealed_bytes];
        self.file.read_exact_at(&mut sealed, self.offset)?;
        vault
            .open(&context(self.offset), sealed)
            .map_err(io::Error::other)
    }
}

fn context(offset: u64) -> Vec<u8> {
    format!("spool {offset}").into()
}
