//! Signatures in the Standard Webhooks format, and the id in a call's callback URL.

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use uuid::Uuid;

use crate::crypto::vault::Vault;

pub const HEADERS: [&str; 3] = ["webhook-id", "webhook-timestamp", "webhook-signature"];
const MAX_CLOCK_SKEW_SECONDS: u64 = 300;

pub fn sign(key: &[u8], id: &str, timestamp: &str, body: &[u8]) -> String {
    let mut context = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    [id.as_bytes(), b".", timestamp.as_bytes(), b".", body]
        .into_iter()
        .for_each(|part| context.update(part));
    format!("v1,{}", BASE64_STANDARD.encode(context.sign()))
}

/// Checks a webhook's signature and timestamp. The array holds the values of [`HEADERS`].
pub fn verify(key: &[u8], [id, timestamp, signatures]: [&str; 3], body: &[u8], now: i64) -> bool {
    let expected = sign(key, id, timestamp, body);
    timestamp
        .parse::<i64>()
        .is_ok_and(|sent| sent.abs_diff(now) <= MAX_CLOCK_SKEW_SECONDS)
        && signatures
            .split(' ')
            .any(|given| constant_time_eq(given, &expected))
}

/// Returns the unguessable id in an execution's callback URL. A signature does not cover the URL,
/// so the URL itself must be known only to the call's receiver.
pub fn callback_id(vault: &Vault, execution: Uuid) -> String {
    format!(
        "{execution}.{}",
        hex::encode(vault.hash("callback", &[execution.as_bytes()]))
    )
}

/// Returns the execution that a callback id belongs to, or `None` if the id is not genuine.
pub fn verify_callback_id(vault: &Vault, callback: &str) -> Option<Uuid> {
    callback
        .split_once('.')?
        .0
        .parse()
        .ok()
        .filter(|execution| constant_time_eq(callback, &callback_id(vault, *execution)))
}

fn constant_time_eq(given: &str, expected: &str) -> bool {
    constant_time::verify_slices_are_equal(given.as_bytes(), expected.as_bytes()).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_for_its_body_and_for_five_minutes() {
        let key = Vec::from_iter(0..32);
        let body = br#"{"a":1}"#;
        let headers = [
            "msg_1",
            "1700000000",
            "v1,old v1,AMaOha7DUT/0J0JMycRuYOBSvbx3WtwLd2khXXbaVj4=",
        ];
        assert!(verify(&key, headers, body, 1_700_000_300));
        assert!(
            !verify(&key, headers, body, 1_700_000_301)
                && !verify(&key, headers, b"{}", 1_700_000_000)
        );
    }
}
