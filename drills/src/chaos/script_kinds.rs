//! The scripts that the drills run. Each write is a call of an unrepeatable tool that logs its
//! parameters, and those name the script and the step.

use crate::scripts::SUSPENDING_SLEEP_SECONDS;

/// A script that ends because of its writes gives these words, their error codes and a full stop.
pub(super) const FAILED_WRITES: &str = "writes ended in";

/// What every script starts with. `write` makes one write for each tool that it is given, in
/// parallel, and adds their parameters to the result. `token` comes last, so that the tools take one
/// write in a hundred for a slow one.
const PRELUDE: &str = r#"import datetime, random, sys, time, uuid
result = []
def write(*tool_ids):
    calls = []
    for tool_id in tool_ids:
        result.append({
            "script": SCRIPT,
            "step": len(result),
            "at": datetime.datetime.now().isoformat(),
            "id": str(uuid.uuid4()),
            "token": random.getrandbits(48),
        })
        calls.append((tool_id, result[-1]))
    answers = tools.gather(calls, return_exceptions=True)
    codes = {answer.code for answer in answers if isinstance(answer, ToolError)}
    if codes:
        sys.exit(f"{FAILED_WRITES} {', '.join(sorted(codes))}.")
    assert answers == [parameters for _, parameters in calls], answers
"#;
const FIRST_WRITES: &str = r#"write("unrepeatable")
write("api", "resident", "unrepeatable")
"#;
const LAST_WRITES: &str = r#"write("resident")
write("api")
"#;
/// A sleep counts from the end of the write, so a script that a fault has held up may have too
/// little of it left to be suspended. This one therefore sleeps until it is.
const DIVERGING: &str = r#"with open("/dev/urandom", "rb") as source:
    noise = source.read(16).hex()
try:
    tools.unrepeatable(script=SCRIPT, step=0, noise=noise)
except ToolError as error:
    if error.code != "E3109":
        raise
while True:
    time.sleep(SLEEP_SECONDS)
"#;
/// The process takes a name, by which the drill can tell it from a warm parent and its spare.
const NAME_PROCESS: &str = r#"import ctypes
PR_SET_NAME = 15
assert ctypes.CDLL(None).prctl(PR_SET_NAME, PROCESS_NAME.encode(), 0, 0, 0) == 0
"#;
const APPROVED_WRITES: &str = r#"write("unrepeatable")
write("needs_approval")
"#;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ScriptKind {
    /// Writes in turn and in parallel, and is replayed only if a fault or a long wait stops it.
    Straight,
    /// Makes the same writes, with a sleep among them that suspends it.
    Sleeping,
    /// Makes a write whose parameters differ in its replay, which must be stopped.
    Diverging,
    /// Makes a write, and then another that needs approval.
    AwaitingApproval,
}

impl ScriptKind {
    pub(super) fn code(self, number: usize) -> String {
        let body = match self {
            Self::Straight => format!("{FIRST_WRITES}{LAST_WRITES}"),
            Self::Sleeping => format!("{FIRST_WRITES}time.sleep(SLEEP_SECONDS)\n{LAST_WRITES}"),
            Self::Diverging => DIVERGING.to_owned(),
            Self::AwaitingApproval => format!("{}{APPROVED_WRITES}", code_to_name_process()),
        };
        format!(
            "SCRIPT = {number}\nSLEEP_SECONDS = {SUSPENDING_SLEEP_SECONDS}\n\
             FAILED_WRITES = {FAILED_WRITES:?}\n{PRELUDE}{body}"
        )
    }

    /// How many writes one whole run makes.
    pub(super) fn writes(self) -> usize {
        match self {
            Self::Straight | Self::Sleeping => 6,
            Self::Diverging => 1,
            Self::AwaitingApproval => 2,
        }
    }

    pub(super) fn sleeps(self) -> bool {
        matches!(self, Self::Sleeping | Self::Diverging)
    }
}

/// The name that a script gives its process. It differs between drills that run on one machine, and
/// fits the 15 bytes that Linux keeps.
pub(super) fn process_name() -> String {
    format!("script-{}", std::process::id())
}

pub(super) fn code_to_name_process() -> String {
    format!("PROCESS_NAME = {:?}\n{NAME_PROCESS}", process_name())
}
