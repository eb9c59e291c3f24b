//! Runs the built-in tool `echo`, which returns its parameters.

use futures::future::BoxFuture;
use toolbus_core::lifecycle::AttemptEnd;

use crate::attempt::masking::OutputMasker;
use crate::attempt::{Attempt, Executor, artifacts, check_result};
use crate::sandbox;

pub(super) struct Echo;

impl Executor for Echo {
    fn run<'a>(&'a self, attempt: Attempt<'a>) -> BoxFuture<'a, AttemptEnd> {
        let Attempt {
            worker,
            tool,
            input,
            ..
        } = attempt;
        Box::pin(async move {
            let ending = sandbox::accept_result(input.call.parameters.clone());
            let ending = check_result(worker, tool, input, ending).await;
            let output = OutputMasker::new(input.call, &[]).apply(ending.into());
            artifacts::store_outputs(worker, input, output).await
        })
    }
}
