//! The endpoints for watching and operating a running system.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Access, EventStream, JsonObject};
use crate::Event;
use crate::api::{
    self, BreakerInfo, ConsoleKeys, DeadMessage, Identity, JobInfo, Overview, Page, Removed,
    SignInLink,
};

endpoints! {
    /// Say whose key this is.
    GetIdentity = GET "/v1/me" {
        access: Access::ANY_MEMBER.or_operator(),
        reply: Identity,
    }

    /// Read recent calls, the backlog and the workers.
    GetOverview = GET "/v1/overview" {
        access: Access::READER.or_operator(),
        query: OverviewQuery,
        reply: Overview,
    }

    /// Follow the lifecycle events, as server-sent events.
    FollowEvents = GET "/v1/events" {
        access: Access::ANY_MEMBER,
        reply: EventStream<Event>,
    }

    /// List the breakers that are not closed.
    ListBreakers = GET "/v1/breakers" {
        access: Access::READER,
        reply: Page<BreakerInfo>,
    }

    /// Close a breaker.
    CloseBreaker(name) = DELETE "/v1/breakers/{name}" {
        access: Access::ADMIN,
        audit_action: "breaker.close",
        reply: Removed,
    }

    /// List the oldest messages of the dead queue.
    ListDead = GET "/v1/dead" {
        access: Access::OPERATOR,
        reply: Page<DeadMessage>,
    }

    /// Publish a dead message again.
    ReplayDead(id) = POST "/v1/dead/{id}/replay" {
        access: Access::OPERATOR,
        audit_action: "dead.replay",
        reply: Removed,
    }

    /// Drop a dead message.
    DropDead(id) = DELETE "/v1/dead/{id}" {
        access: Access::OPERATOR,
        audit_action: "dead.drop",
        reply: Removed,
    }

    /// List the scheduled jobs.
    ListJobs = GET "/v1/jobs" {
        access: Access::OPERATOR,
        reply: Page<JobInfo>,
    }

    /// Make a scheduled job due now.
    RunJob(name) = POST "/v1/jobs/{name}/run" {
        access: Access::OPERATOR,
        audit_action: "job.run",
        reply: JobInfo,
    }

    /// Make a link that signs in to the console once.
    MakeSignInLink = POST "/v1/console/links" {
        access: Access::READER.or_operator(),
        body: ConsoleKeys,
        reply: SignInLink,
    }

    /// Trade a link's ticket for its keys.
    SignIn = POST "/v1/console/sign-in" {
        access: Access::OPEN,
        body: api::SignIn,
        reply: ConsoleKeys,
    }

    /// Read this description.
    GetDescription = GET "/openapi.json" {
        access: Access::OPEN,
        reply: JsonObject,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OverviewQuery {
    pub minutes: Option<u32>,
}
