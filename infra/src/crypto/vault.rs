//! Everything that depends on the master key: authenticated encryption ("sealing"), and keyed
//! hashes that reveal nothing to a reader of the stores.
//!
//! Data is sealed under the keys of a [`KeyRing`]. The first ring is derived from the first master
//! key. A rotation stores the ring sealed under the new master key, so processes with either master
//! key seal and hash alike.

use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{digest, hmac, rand};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use toolbus_schemas::json::to_bytes;

/// The first byte of sealed data, followed by a generation and a salt. The salt gives each message
/// a key of its own, so there is no limit on the number of messages.
const SALTED_FORMAT: u8 = 2;
const SALT_BYTES: usize = 24;
/// The bytes that sealing adds: the header and the authentication tag.
pub const SEAL_OVERHEAD_BYTES: usize = 3 + SALT_BYTES + 16;
/// The longest lifetime of a minted token, and so how long a superseded generation still verifies
/// one.
pub const MAX_TOKEN_LIFETIME_SECONDS: u32 = 86_400;
/// The length of a keyed hash. Stored data depends on it, so it can never change.
pub const HASH_BYTES: usize = 20;
const RING_CONTEXT: &[u8] = b"ring";

pub type Hash = Vec<u8>;
type Secret = [u8; 32];

/// The master key and the data keys that it protects.
#[derive(Clone)]
pub struct Vault(Arc<Inner>);

struct Inner {
    master: Secret,
    ring: RwLock<(KeyRing, hmac::Key)>,
}

/// The data keys: one for hashing, and one for sealing in each generation.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct KeyRing {
    /// The hashing key never changes, since stored hashes must go on matching.
    hashing: Secret,
    generations: Vec<Generation>,
    current: u16,
}

#[derive(Clone, Serialize, Deserialize)]
struct Generation {
    secret: Secret,
    superseded_at: Option<i64>,
}

#[derive(Debug, thiserror::Error)]
#[error("the data was sealed with another TOOLBUS_MASTER_KEY, or is damaged")]
pub struct DecryptionError;

impl Vault {
    /// Returns `None` unless the key is 32 bytes in base64.
    pub fn new(master_key: &str) -> Option<Self> {
        let master: Secret = BASE64_STANDARD
            .decode(master_key.trim())
            .ok()?
            .try_into()
            .ok()?;
        let generations = vec![Generation {
            secret: derive(&master, b"sealing"),
            superseded_at: None,
        }];
        let ring = KeyRing {
            hashing: derive(&master, b"hashing"),
            generations,
            current: 0,
        };
        Some(Self(Arc::new(Inner {
            master,
            ring: RwLock::new(ring.with_hashing_key()),
        })))
    }

    /// Returns a keyed hash of `parts`, in which the boundaries between parts matter. Hashes for
    /// different purposes never collide.
    pub fn hash(&self, purpose: &str, parts: &[&[u8]]) -> Hash {
        hash(&self.0.ring.read().1, purpose, parts)
    }

    /// Returns a value that identifies this master key without revealing it.
    pub fn master_key_check(&self) -> Hash {
        hash(
            &hmac::Key::new(hmac::HMAC_SHA256, &derive(&self.0.master, b"hashing")),
            "check",
            &[],
        )
    }

    /// Encrypts `bytes` so that they can be opened only with the same `context`.
    pub fn seal(&self, context: &[u8], bytes: Vec<u8>) -> Vec<u8> {
        let (generation, secret) = self.current_generation();
        seal(generation, &secret, context, bytes)
    }

    /// Tells sealed bytes from JSON, which never begins with the same byte.
    pub fn is_sealed(bytes: &[u8]) -> bool {
        bytes.first() == Some(&SALTED_FORMAT)
    }

    /// Decrypts sealed bytes. It refuses plain bytes, which anybody could have written.
    pub fn open(&self, context: &[u8], bytes: Vec<u8>) -> Result<Vec<u8>, DecryptionError> {
        open(
            |number| {
                Some(
                    self.0
                        .ring
                        .read()
                        .0
                        .generations
                        .get(usize::from(number))?
                        .secret,
                )
            },
            context,
            bytes,
        )
    }

    /// Returns the current generation, and its key for signing minted tokens.
    pub fn signing_key(&self) -> (u16, Secret) {
        let (generation, secret) = self.current_generation();
        (generation, derive(&secret, b"tokens"))
    }

    pub fn verifying_key(&self, generation: u16) -> Option<Secret> {
        let found = self
            .0
            .ring
            .read()
            .0
            .generations
            .get(usize::from(generation))?
            .clone();
        let oldest = chrono::Utc::now().timestamp() - i64::from(MAX_TOKEN_LIFETIME_SECONDS);
        found
            .superseded_at
            .is_none_or(|at| at > oldest)
            .then(|| derive(&found.secret, b"tokens"))
    }

    fn current_generation(&self) -> (u16, Secret) {
        let ring = &self.0.ring.read().0;
        (
            ring.current,
            ring.generations[usize::from(ring.current)].secret,
        )
    }

    pub(crate) fn ring(&self) -> KeyRing {
        self.0.ring.read().0.clone()
    }

    /// Encrypts `ring` under this master key.
    pub(crate) fn wrap_ring(&self, ring: &KeyRing) -> Vec<u8> {
        seal(
            0,
            &derive(&self.0.master, RING_CONTEXT),
            RING_CONTEXT,
            to_bytes(ring),
        )
    }

    /// Switches to a ring that was wrapped under this master key.
    pub(crate) fn load_wrapped_ring(&self, wrapped: Vec<u8>) -> Result<(), DecryptionError> {
        let plain = open(
            |_| Some(derive(&self.0.master, RING_CONTEXT)),
            RING_CONTEXT,
            wrapped,
        )?;
        *self.0.ring.write() = serde_json::from_slice::<KeyRing>(&plain)
            .map_err(|_| DecryptionError)?
            .with_hashing_key();
        Ok(())
    }
}

impl KeyRing {
    fn with_hashing_key(self) -> (Self, hmac::Key) {
        let hashing = hmac::Key::new(hmac::HMAC_SHA256, &self.hashing);
        (self, hashing)
    }

    /// Adds a generation that nothing is sealed under yet.
    pub(crate) fn add_generation(&mut self) {
        self.generations.push(Generation {
            secret: random(),
            superseded_at: None,
        });
    }

    /// Seals under the newest generation from now on, and returns its number.
    pub(crate) fn activate_newest_generation(&mut self) -> u16 {
        self.current = (self.generations.len() - 1) as u16;
        for older in &mut self.generations[..usize::from(self.current)] {
            older
                .superseded_at
                .get_or_insert(chrono::Utc::now().timestamp());
        }
        self.current
    }
}

fn derive(secret: &Secret, purpose: &[u8]) -> Secret {
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), purpose);
    tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

fn hash(key: &hmac::Key, purpose: &str, parts: &[&[u8]]) -> Hash {
    let mut context = hmac::Context::with_key(key);
    for part in std::iter::once(&purpose.as_bytes()).chain(parts) {
        context.update(&(part.len() as u64).to_le_bytes());
        context.update(part);
    }
    context.sign().as_ref()[..HASH_BYTES].to_vec()
}

fn cipher(secret: &Secret) -> LessSafeKey {
    LessSafeKey::new(UnboundKey::new(&AES_256_GCM, secret).expect("the key has 32 bytes"))
}

fn seal(generation: u16, secret: &Secret, context: &[u8], mut bytes: Vec<u8>) -> Vec<u8> {
    let salt = &random()[..SALT_BYTES];
    let nonce = Nonce::assume_unique_for_key([0; NONCE_LEN]);
    let sealed = cipher(&derive(secret, salt)).seal_in_place_append_tag(
        nonce,
        Aad::from(context),
        &mut bytes,
    );
    sealed.expect("no message nears the cipher's limit");
    [
        &[SALTED_FORMAT][..],
        &generation.to_be_bytes(),
        salt,
        &bytes,
    ]
    .concat()
}

fn open(
    secret: impl Fn(u16) -> Option<Secret>,
    context: &[u8],
    mut bytes: Vec<u8>,
) -> Result<Vec<u8>, DecryptionError> {
    let [SALTED_FORMAT, high, low, rest @ ..] = bytes.as_mut_slice() else {
        return Err(DecryptionError);
    };
    let (salt, sealed) = rest
        .split_at_mut_checked(SALT_BYTES)
        .ok_or(DecryptionError)?;
    let key = derive(
        &secret(u16::from_be_bytes([*high, *low])).ok_or(DecryptionError)?,
        salt,
    );
    let plain = cipher(&key).open_in_place(
        Nonce::assume_unique_for_key([0; NONCE_LEN]),
        Aad::from(context),
        sealed,
    );
    plain
        .map(|plain| plain.to_vec())
        .map_err(|_| DecryptionError)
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

/// Generates an API key. The prefix lets a secret scanner find one that has leaked.
pub fn new_api_key() -> String {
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
        assert_eq!(
            vault.open(b"row", sealed.clone()).unwrap(),
            b"{\"canary\":1}"
        );
        assert!(vault.open(b"another row", sealed.clone()).is_err());
        assert!(vault.open(b"row", sealed[..5].to_vec()).is_err());
        assert!(vault.open(b"row", b"{}".to_vec()).is_err());
        assert!(other.open(b"row", sealed).is_err());
        assert_ne!(
            vault.hash("p", &[b"ab", b"c"]),
            vault.hash("p", &[b"a", b"bc"])
        );
    }

    #[test]
    fn a_new_master_key_opens_everything_and_the_old_one_nothing_new() {
        let [old, new] = [(); 2].map(|()| Vault::new(&new_master_key()).unwrap());
        let earlier = old.seal(b"row", b"first".into());
        let mut ring = old.ring();
        ring.add_generation();
        ring.activate_newest_generation();
        assert!(old.load_wrapped_ring(new.wrap_ring(&ring)).is_err());
        new.load_wrapped_ring(new.wrap_ring(&ring)).unwrap();

        assert_eq!(new.open(b"row", earlier).unwrap(), b"first");
        assert!(
            old.open(b"row", new.seal(b"row", b"second".into()))
                .is_err()
        );
        assert_eq!(new.hash("p", &[]), old.hash("p", &[]));
        assert_eq!(new.verifying_key(0), Some(old.signing_key().1));
        assert_eq!(new.seal(b"row", Vec::new()).len(), SEAL_OVERHEAD_BYTES);
    }
}
