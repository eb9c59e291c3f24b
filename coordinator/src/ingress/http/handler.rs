//! Joins an endpoint's declaration to its handler. The handler compiles only if its path
//! parameters, query, body and reply are of the types that the endpoint declares.

use std::marker::PhantomData;

use axum::extract::{Request, State};
use axum::handler::Handler;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use axum::{Extension, Json};
use toolbus_schemas::api::endpoints::{Endpoint, Route};

use super::authorize::AuditDetails;
use super::body::UnreadBody;
use super::extract::{
    BearerSecret, CallerContext, JsonBody, PathId, PathIds, PathName, Query, RequestOrigin,
    TenantMember, UntypedJsonBody,
};
use super::{ApiResult, App};
use crate::access::Principal;

/// A route with its handler. The router adds the guard that enforces the route's access rule.
pub(crate) struct RouteHandler {
    pub route: Route,
    pub handler: MethodRouter<App>,
}

pub(crate) trait HandledBy: Endpoint + Sized {
    fn handled_by<H, Arguments, T>(handler: H) -> RouteHandler
    where
        H: Handler<T, App> + HandlerOf<Self, Arguments>,
        T: 'static,
    {
        let route = Self::ROUTE;
        let method = MethodFilter::try_from(route.method.clone())
            .expect("an endpoint's method is a standard one");
        RouteHandler {
            route,
            handler: on(method, handler),
        }
    }
}

impl<E: Endpoint> HandledBy for E {}

/// A function whose arguments and result all fit the endpoint `E`.
pub(crate) trait HandlerOf<E, Arguments> {}

macro_rules! impl_handler_of {
    ($($argument:ident),+) => {
        impl<E, Function, Pending, $($argument),+> HandlerOf<E, ($($argument,)+)> for Function
        where
            E: Endpoint,
            Function: FnOnce($($argument),+) -> Pending,
            Pending: Future<Output: ReplyOf<E::Reply>>,
            $($argument: ArgumentOf<E>,)+
        {
        }
    };
}

impl_handler_of!(A1);
impl_handler_of!(A1, A2);
impl_handler_of!(A1, A2, A3);
impl_handler_of!(A1, A2, A3, A4);
impl_handler_of!(A1, A2, A3, A4, A5);
impl_handler_of!(A1, A2, A3, A4, A5, A6);
impl_handler_of!(A1, A2, A3, A4, A5, A6, A7);

/// What a handler of the endpoint `E` may take from a request.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an input that `{E}` declares")]
pub(crate) trait ArgumentOf<E> {}

impl<E: Endpoint<PathParameters = [&'static str; 1]>> ArgumentOf<E> for PathId {}
impl<E: Endpoint<PathParameters = [&'static str; 1]>> ArgumentOf<E> for PathName {}
impl<E: Endpoint<PathParameters = [&'static str; 2]>> ArgumentOf<E> for PathIds {}
impl<E: Endpoint<Query = Q>, Q> ArgumentOf<E> for Query<Q> {}
impl<E: Endpoint<Body = B>, B> ArgumentOf<E> for JsonBody<B> {}

// These fit any endpoint.
impl<E> ArgumentOf<E> for State<App> {}
impl<E> ArgumentOf<E> for Principal {}
impl<E> ArgumentOf<E> for TenantMember {}
impl<E> ArgumentOf<E> for BearerSecret {}
impl<E> ArgumentOf<E> for CallerContext {}
impl<E> ArgumentOf<E> for RequestOrigin {}
impl<E> ArgumentOf<E> for HeaderMap {}

// A handler that takes one of these parses the body itself, so the compiler cannot check its type.
impl<E> ArgumentOf<E> for UnreadBody {}
impl<E> ArgumentOf<E> for UntypedJsonBody {}
impl<E> ArgumentOf<E> for Request {}

/// A handler's result whose body, on success, is an `R`.
#[diagnostic::on_unimplemented(message = "`{Self}` is not the declared reply, `{R}`")]
pub(crate) trait ReplyOf<R> {}

impl<R> ReplyOf<R> for Json<R> {}
impl<R> ReplyOf<R> for RawReply<R> {}
impl<R, T: ReplyOf<R>> ReplyOf<R> for ApiResult<T> {}
impl<R, T: ReplyOf<R>> ReplyOf<R> for (StatusCode, T) {}
impl<R, T: ReplyOf<R>> ReplyOf<R> for (Extension<AuditDetails>, T) {}

/// A response that the handler builds itself, such as a stream, and whose body it promises is an
/// `R`.
pub(crate) struct RawReply<R>(Response, PhantomData<fn() -> R>);

impl<R> RawReply<R> {
    pub(crate) fn new(response: impl IntoResponse) -> Self {
        Self(response.into_response(), PhantomData)
    }
}

impl<R> IntoResponse for RawReply<R> {
    fn into_response(self) -> Response {
        self.0
    }
}
