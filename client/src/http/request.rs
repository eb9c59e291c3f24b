//! A request to any endpoint, typed by the endpoint's declaration.

use std::marker::PhantomData;
use std::time::Duration;

use reqwest::RequestBuilder;
use serde::Serialize;
use serde::de::DeserializeOwned;
use toolbus_schemas::api::endpoints::Endpoint;
use toolbus_schemas::api::{ErrorBody, Page};

use crate::Error;

/// A request to the endpoint `E` that has not been sent yet.
/// [`Http::request`](crate::Http::request) makes one.
#[must_use = "a request does nothing until it is sent"]
pub struct EndpointRequest<E> {
    builder: RequestBuilder,
    endpoint: PhantomData<fn() -> E>,
}

impl<E: Endpoint> EndpointRequest<E> {
    pub(super) fn new(builder: RequestBuilder) -> Self {
        Self {
            builder,
            endpoint: PhantomData,
        }
    }

    pub fn query(self, query: &E::Query) -> Self
    where
        E::Query: Serialize,
    {
        self.query_pairs(query)
    }

    /// Adds names and values to the query, without checking them against the endpoint.
    pub fn query_pairs(self, pairs: &(impl Serialize + ?Sized)) -> Self {
        Self::new(self.builder.query(pairs))
    }

    pub fn body(self, body: &E::Body) -> Self
    where
        E::Body: Serialize,
    {
        Self::new(self.builder.json(body))
    }

    /// Replaces the default limit of two minutes for the whole exchange.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self::new(self.builder.timeout(timeout))
    }

    /// Sends the request and returns its reply. A refusal is [`Error::Refused`].
    pub async fn send(self) -> Result<E::Reply, Error>
    where
        E::Reply: DeserializeOwned,
    {
        fetch_json(self.builder).await
    }

    /// Follows a list's cursors, and returns the items of all its pages. The query must not have a
    /// cursor of its own.
    pub async fn all_pages<T: DeserializeOwned>(self) -> Result<Vec<T>, Error>
    where
        E: Endpoint<Reply = Page<T>>,
    {
        fetch_all_pages(self.builder).await
    }

    /// For a request or a reply that is not the declared JSON.
    pub(super) fn untyped(self) -> RequestBuilder {
        self.builder
    }
}

/// Returns the status and the body, whatever the status is.
pub(super) async fn fetch(request: RequestBuilder) -> Result<(u16, Vec<u8>), Error> {
    let response = request.send().await.map_err(Error::Http)?;
    let status = response.status().as_u16();
    Ok((status, response.bytes().await.map_err(Error::Http)?.into()))
}

/// Returns a successful response whose body is still to be read.
pub(super) async fn open(request: RequestBuilder) -> Result<reqwest::Response, Error> {
    let response = request.send().await.map_err(Error::Http)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.bytes().await.map_err(Error::Http)?;
    match serde_json::from_slice(&body) {
        Ok(ErrorBody { error }) => Err(error.into()),
        Err(_) => Err(Error::Unexpected(status.as_u16())),
    }
}

pub(super) async fn fetch_json<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, Error> {
    let response = open(request).await?;
    let status = response.status().as_u16();
    let body = response.bytes().await.map_err(Error::Http)?;
    serde_json::from_slice(&body).map_err(|_| Error::Unexpected(status))
}

pub(super) async fn fetch_all_pages<T: DeserializeOwned>(
    request: RequestBuilder,
) -> Result<Vec<T>, Error> {
    let (client, request) = request.build_split();
    let request = request.map_err(Error::Http)?;
    let mut items = Vec::new();
    let mut cursor = None;
    loop {
        let copy = request.try_clone().expect("a list's request has no stream");
        let next = RequestBuilder::from_parts(client.clone(), copy).query(&[("cursor", &cursor)]);
        let page: Page<T> = fetch_json(next).await?;
        items.extend(page.items);
        if page.next_cursor.is_none() || page.next_cursor == cursor {
            return Ok(items);
        }
        cursor = page.next_cursor;
    }
}
