//! Everything derived from the master key: sealed bytes, and hashes that reveal nothing to a reader of the stores.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::{digest, hmac, rand};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// The first byte of sealed data. No JSON text starts with it.
const SEALED: u8 = 1;

pub type Hash = Vec<u8>;

#[derive(Clone)]
pub struct Vault(Arc<Keys>);

struct Keys {
    hashing: hmac::Key,
    sealing: RandomizedNonceKey,
}

#[derive(Debug, thiserror::Error)]
#[error("the data was sealed with another TOOLBUS_MASTER_KEY, or is damaged")]
pub struct Unopenable;

impl Vault {
    /// `None` unless the key is 32 bytes in base64.
    pub fn new(master_key: &str) -> Option<Self> {
        let master = BASE64_STANDARD.decode(master_key.trim()).ok().filter(|bytes| bytes.len() == 32)?;
        let derive = |purpose: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &master), purpose.as_bytes());
        let hashing = hmac::Key::new(hmac::HMAC_SHA256, derive("hashing").as_ref());
        let sealing = RandomizedNonceKey::new(&AES_256_GCM, derive("sealing").as_ref()).ok()?;
        Some(Self(Arc::new(Keys { hashing, sealing })))
    }

    /// A keyed hash of `parts`, whose boundaries count. Hashes for different purposes never collide.
    pub fn hash(&self, purpose: &str, parts: &[&[u8]]) -> Hash {
        let mut context = hmac::Context::with_key(&self.0.hashing);
        for part in std::iter::once(&purpose.as_bytes()).chain(parts) {
            context.update(&(part.len() as u64).to_le_bytes());
            context.update(part);
        }
        context.sign().as_ref()[..20].to_vec()
    }

    pub fn check_value(&self) -> Hash {
        self.hash("check", &[])
    }

    /// Encrypts `bytes` so that they open only beside the same `context`.
    pub fn seal(&self, context: &[u8], mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce = self.0.sealing.seal_in_place_append_tag(Aad::from(context), &mut bytes);
        [&[SEALED], nonce.expect("no message nears the cipher's limit").as_ref().as_slice(), &bytes].concat()
    }

    /// Decrypts what was sealed, and passes plain JSON through.
    pub fn open(&self, context: &[u8], bytes: Vec<u8>) -> Result<Vec<u8>, Unopenable> {
        if bytes.first() == Some(&SEALED) { self.open_sealed(context, bytes) } else { Ok(bytes) }
    }

    /// Decrypts, and refuses plain bytes, which anybody could have written.
    pub fn open_sealed(&self, context: &[u8], mut bytes: Vec<u8>) -> Result<Vec<u8>, Unopenable> {
        let [SEALED, rest @ ..] = bytes.as_mut_slice() else { return Err(Unopenable) };
        let (nonce, sealed) = rest.split_first_chunk_mut::<NONCE_LEN>().ok_or(Unopenable)?;
        let plain = self.0.sealing.open_in_place(Nonce::from(&*nonce), Aad::from(context), sealed);
        plain.map(|plain| plain.to_vec()).map_err(|_| Unopenable)
    }
}

pub fn sha256(bytes: &[u8]) -> Hash {
    digest::digest(&digest::SHA256, bytes).as_ref().to_vec()
}

fn random() -> [u8; 32] {
    let mut bytes = [0; 32];
    rand::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

pub fn new_master_key() -> String {
    BASE64_STANDARD.encode(random())
}

/// A caller's key. The prefix lets a secret scanner find one that has leaked.
pub fn new_key() -> String {
    format!("tbk_{}", hex::encode(&random()[..24]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sealed_bytes_open_only_with_their_key_and_context() {
        let [vault, other] = [(); 2].map(|()| Vault::new(&new_master_key()).unwrap());
        let sealed = vault.seal(b"row", b"{\"canary\":1}".to_vec());
        assert!(!sealed.windows(6).any(|window| window == b"canary"));
        assert_eq!(vault.open(b"row", sealed.clone()).unwrap(), b"{\"canary\":1}");
        assert!(vault.open(b"another row", sealed.clone()).is_err());
        assert!(vault.open(b"row", sealed[..5].to_vec()).is_err());
        assert!(other.open(b"row", sealed).is_err());
        assert_ne!(vault.hash("p", &[b"ab", b"c"]), vault.hash("p", &[b"a", b"bc"]));
    }
}
