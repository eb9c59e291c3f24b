//! Declares each route of the HTTP API once, as a type that implements [`Endpoint`].
//!
//! The coordinator's router, its OpenAPI document and the client all read these declarations, so
//! they cannot disagree. To add a route, declare it in the module of its subject, and give it a
//! handler in the `routes()` of the coordinator's feature.

/// Declares endpoints. The doc comment becomes the summary in the OpenAPI document, and the name in
/// snake case becomes the operation's id. The path's parameters follow the name, in their order.
macro_rules! endpoints {
    ($(
        $(#[doc = $summary:literal])+
        $name:ident $(($($parameter:ident),+))? = $method:ident $path:literal {
            access: $access:expr,
            $(audit_action: $audit_action:literal,)?
            $(query: $query:ty,)?
            $(caller_fields: [$($caller_field:ident),+],)?
            $(body: $body:ty,)?
            reply: $reply:ty,
        }
    )+) => {$(
        endpoint_type! {
            $(#[doc = $summary])+
            #[doc = concat!("\n`", stringify!($method), " ", $path, "`")]
            $name $(($($parameter),+))? {
                type Query = ($($query)?);
                type Body = ($($body)?);
                type Reply = $reply;

                const ROUTE: super::Route = super::Route {
                    name: stringify!($name),
                    summary: concat!($($summary),+),
                    method: http::Method::$method,
                    path: $path,
                    access: $access,
                    audit_action: optional!($($audit_action)?),
                    query_fields: || {
                        static FIELDS: std::sync::OnceLock<Vec<super::QueryField>> =
                            std::sync::OnceLock::new();
                        let caller_fields = &[$($(stringify!($caller_field)),+)?];
                        FIELDS.get_or_init(|| super::QueryField::all::<($($query)?)>(caller_fields))
                    },
                    describe_body: optional!($(<$body as super::Content>::describe)?),
                    describe_reply: <$reply as super::Content>::describe,
                };
            }
        }
    )+};
}

/// Defines an endpoint's type, which has a field for each parameter of its path.
macro_rules! endpoint_type {
    ($(#[$doc:meta])+ $name:ident { $($items:tt)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $name;

        #[allow(unused_parens, reason = "`(T)` is `T`, and is `()` where no type is given")]
        impl super::Endpoint for $name {
            type PathParameters = [&'static str; 0];
            $($items)+

            fn path_parameters(self) -> Self::PathParameters {
                []
            }
        }
    };
    ($(#[$doc:meta])+ $name:ident ($($parameter:ident),+) { $($items:tt)+ }) => {
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $name<'a> {
            $(pub $parameter: &'a str,)+
        }

        #[allow(unused_parens, reason = "`(T)` is `T`, and is `()` where no type is given")]
        impl<'a> super::Endpoint for $name<'a> {
            type PathParameters = [&'a str; [$(stringify!($parameter)),+].len()];
            $($items)+

            fn path_parameters(self) -> Self::PathParameters {
                [$(self.$parameter),+]
            }
        }
    };
}

macro_rules! optional {
    () => {
        None
    };
    ($value:expr) => {
        Some($value)
    };
}

mod access;
mod audit;
mod content;
mod discovery;
mod executions;
mod hooks;
mod operations;
mod projects;
mod tools;
mod triggers;

use schemars::{JsonSchema, SchemaGenerator};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Role;

pub use access::*;
pub use audit::*;
pub use content::*;
pub use discovery::*;
pub use executions::*;
pub use hooks::*;
pub use operations::*;
pub use projects::*;
pub use tools::*;
pub use triggers::*;

/// One route of the HTTP API. A value of the type holds the parameters of the path.
pub trait Endpoint {
    /// An array with one string for each `{parameter}` of the path.
    type PathParameters: IntoIterator<Item: AsRef<str>>;
    /// The query string, or `()` if the route takes none.
    type Query;
    /// The request's body, or `()` if the route takes none.
    type Body;
    /// The body of a successful response. See [`Content`].
    type Reply;

    const ROUTE: Route;

    fn path_parameters(self) -> Self::PathParameters;
}

/// What an [`Endpoint`] declares, as a value that can go in a list.
#[derive(Clone, Debug)]
pub struct Route {
    /// The name of the endpoint's type.
    pub name: &'static str,
    pub summary: &'static str,
    pub method: http::Method,
    /// The path, with each parameter as `{name}`.
    pub path: &'static str,
    pub access: Access,
    /// What the audit trail calls the change that the route makes. `None` if it is not audited.
    pub audit_action: Option<&'static str>,
    pub query_fields: fn() -> &'static [QueryField],
    /// See [`Content::describe`]. `None` if the route takes no body.
    pub describe_body: Option<fn(&mut SchemaGenerator) -> Value>,
    pub describe_reply: fn(&mut SchemaGenerator) -> Value,
}

/// Who may use a route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Access {
    /// The roles of a tenant's keys that may. A token has the role `agent`.
    pub roles: &'static [Role],
    pub allows_operator: bool,
}

impl Access {
    /// The route takes no key. If it changes anything, its handler checks a signature or a ticket.
    pub const OPEN: Self = Self::roles(&[]);
    pub const ANY_MEMBER: Self =
        Self::roles(&[Role::Agent, Role::Viewer, Role::Approver, Role::Admin]);
    /// Those who may call tools.
    pub const CALLER: Self = Self::roles(&[Role::Agent, Role::Admin]);
    /// Those who may read the whole tenant.
    pub const READER: Self = Self::roles(&[Role::Viewer, Role::Approver, Role::Admin]);
    pub const APPROVER: Self = Self::roles(&[Role::Approver, Role::Admin]);
    pub const ADMIN: Self = Self::roles(&[Role::Admin]);
    pub const OPERATOR: Self = Self::roles(&[]).or_operator();

    const fn roles(roles: &'static [Role]) -> Self {
        Self {
            roles,
            allows_operator: false,
        }
    }

    const fn or_operator(self) -> Self {
        Self {
            allows_operator: true,
            ..self
        }
    }
}

/// One field of a route's query string.
#[derive(Debug, PartialEq)]
pub struct QueryField {
    pub name: String,
    /// `string`, `integer`, `number` or `boolean`.
    pub json_type: &'static str,
}

impl QueryField {
    /// Lists the fields of the query `Q`, and then `caller_fields`: those of an
    /// [`AgentContext`](crate::AgentContext), on a route whose body has no place for them.
    fn all<Q: JsonSchema>(caller_fields: &[&str]) -> Vec<Self> {
        let schema = Q::json_schema(&mut SchemaGenerator::default());
        let properties = schema.get("properties").and_then(Value::as_object);
        let own = properties.into_iter().flatten().map(|(name, field)| {
            // An optional field has a list of types, with `null` last.
            let declared = field["type"].get(0).unwrap_or(&field["type"]);
            let json_type = ["integer", "number", "boolean"]
                .into_iter()
                .find(|json_type| declared == json_type);
            Self {
                name: name.clone(),
                json_type: json_type.unwrap_or("string"),
            }
        });
        let caller = caller_fields.iter().map(|name| Self {
            name: (*name).to_owned(),
            json_type: "string",
        });
        own.chain(caller).collect()
    }
}

/// The query of a list that is ordered by name and has no filter.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PageQuery {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub cursor: String,
    pub limit: Option<u32>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query_fields<E: Endpoint>() -> Vec<(&'static str, &'static str)> {
        let fields = (E::ROUTE.query_fields)().iter();
        fields
            .map(|field| (&*field.name, field.json_type))
            .collect()
    }

    #[test]
    fn query_fields_come_from_the_query_type_and_the_caller_fields() {
        assert_eq!(query_fields::<CreateKey>(), []);
        assert_eq!(query_fields::<CallTool>(), [("wait", "number")]);
        assert_eq!(query_fields::<ExportAudit>(), [("after", "integer")]);
        assert_eq!(
            query_fields::<ListTools>(),
            [
                ("cursor", "string"),
                ("limit", "integer"),
                ("format", "string"),
                ("tools", "string"),
                ("may_need_approval", "boolean"),
                ("agent_did", "string"),
                ("user_id", "string"),
                ("project_id", "string"),
            ]
        );
    }
}
