//! Overwrites credentials in what a host sends back. The length is unchanged, so every
//! `Content-Length` stays valid.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes};
use hyper::Response;
use hyper::body::{Body as _, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::HeaderValue;
use memchr::memmem;

use super::CallCredential;

const MASK_BYTE: u8 = b'*';

pub(crate) struct Scrubber {
    secrets: Vec<String>,
    /// The unscrubbed end of the input so far, which is held back because it may be the start of a
    /// secret.
    held_back: Vec<u8>,
    /// How many bytes at the start of `held_back` are the end of a secret that has already been
    /// found.
    masked_prefix_len: usize,
    /// How many secrets have been overwritten.
    scrub_count: Arc<AtomicU64>,
}

impl Scrubber {
    pub(crate) fn for_credentials<'a>(
        credentials: impl IntoIterator<Item = &'a CallCredential>,
    ) -> Option<Self> {
        let secrets: Vec<_> = credentials
            .into_iter()
            .flat_map(|each| each.credential.masked_spellings())
            .collect();
        (!secrets.is_empty()).then_some(Self {
            secrets,
            held_back: Vec::new(),
            masked_prefix_len: 0,
            scrub_count: Arc::default(),
        })
    }

    pub(crate) fn scrub_all(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.scrub_chunk(bytes, true)
    }

    /// Adds a chunk, and returns the scrubbed bytes that can no longer turn out to be part of a
    /// secret.
    fn scrub_chunk(&mut self, chunk: &[u8], is_last: bool) -> Vec<u8> {
        self.held_back.extend_from_slice(chunk);
        let partial_match_len = |secret: &String| {
            (1..secret.len())
                .rev()
                .find(|length| self.held_back.ends_with(&secret.as_bytes()[..*length]))
        };
        let held_len = if is_last {
            0
        } else {
            self.secrets
                .iter()
                .filter_map(partial_match_len)
                .max()
                .unwrap_or(0)
        };
        let mut output = self.held_back.clone();
        let cut = self.held_back.len() - held_len;
        let mut masked_len = self.masked_prefix_len;
        output[..masked_len].fill(MASK_BYTE);
        for secret in &self.secrets {
            for start in memmem::find_iter(&self.held_back, secret).take_while(|start| *start < cut)
            {
                output[start..start + secret.len()].fill(MASK_BYTE);
                masked_len = masked_len.max(start + secret.len());
                self.scrub_count.fetch_add(1, Ordering::Relaxed);
            }
        }
        self.held_back.drain(..cut);
        self.masked_prefix_len = masked_len.saturating_sub(cut);
        output.truncate(cut);
        output
    }

    /// Scrubs a response's headers and body, and drops its trailers and reason phrase. Each secret
    /// is counted in `scrub_count` before the tool can read the bytes that replace it.
    pub(super) fn scrub_response(
        mut self,
        response: Response<Incoming>,
        scrub_count: &Arc<AtomicU64>,
    ) -> Response<Body> {
        self.scrub_count = Arc::clone(scrub_count);
        let (mut head, mut body) = response.into_parts();
        head.extensions.remove::<ReasonPhrase>();
        for value in head.headers.values_mut() {
            *value = HeaderValue::from_bytes(&self.scrub_all(value.as_bytes()))
                .unwrap_or(HeaderValue::from_static(""));
        }
        if body.is_end_stream() {
            return Response::from_parts(head, Body::empty());
        }
        let mut is_over = false;
        let chunks = futures::stream::poll_fn(move |context: &mut Context| {
            if is_over {
                return Poll::Ready(None);
            }
            let frame = ready!(Pin::new(&mut body).poll_frame(context)).transpose()?;
            is_over = frame.is_none();
            let chunk: Bytes = frame
                .and_then(|frame| frame.into_data().ok())
                .unwrap_or_default();
            Poll::Ready(Some(Ok::<_, hyper::Error>(
                self.scrub_chunk(&chunk, is_over),
            )))
        });
        Response::from_parts(head, Body::from_stream(chunks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_overwritten_wherever_the_chunks_end() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let secrets = ["abca", "bcab-long", "ab-l"].map(String::from).to_vec();
            let text: String = (0..8)
                .map(|_| {
                    *random
                        .choice(&["abca", "bcab-long", "ab", "c", " "])
                        .unwrap()
                })
                .collect();
            let mut scrubber = Scrubber {
                secrets,
                held_back: Vec::new(),
                masked_prefix_len: 0,
                scrub_count: Arc::default(),
            };
            let mut output = Vec::new();
            let mut left = text.as_bytes();
            while !left.is_empty() {
                let (chunk, rest) = left.split_at(random.usize(..=left.len().min(6)));
                output.extend(scrubber.scrub_chunk(chunk, false));
                left = rest;
            }
            let output =
                String::from_utf8([output, scrubber.scrub_chunk(&[], true)].concat()).unwrap();
            assert!(
                output.len() == text.len()
                    && !output.contains("abca")
                    && !output.contains(['l', 'g']),
                "{text}: {output}"
            );
            assert_eq!(
                scrubber.scrub_count.load(Ordering::Relaxed) > 0,
                output != text
            );
            assert_eq!(output.matches(' ').count(), text.matches(' ').count());
        }
    }
}
