//! Seals pending audit entries into one hash chain for each tenant, and verifies a chain.
//!
//! An entry's hash is keyed, and covers its tenant, its sequence number and the entry before it.
//! Someone who has the database but not the master key can only roll a chain back to an earlier
//! state and have entries sealed again. A head that was saved earlier reveals that, and so do the
//! sealing times.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use chrono::DateTime;
use serde_json::Value;
use toolbus_infra::crypto::vault::{Hash, Vault};
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::TenantId;
use toolbus_schemas::audit::{AuditEntry, Verification, format_time};
use toolbus_schemas::json::to_bytes;

use super::Auditor;
use super::sql::{
    self, AuditRow, BATCH_SIZE, ChainFloor, ChainHead, PendingAuditEntry, ProjectUsageDelta,
};

const SEAL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_SEAL_PASSES_BEFORE_READ: usize = 5;

impl Auditor {
    pub(crate) async fn run_sealer(&self) -> Infallible {
        loop {
            self.store.until_up().await;
            // A pass fails where another coordinator was quicker.
            if !self.seal().await.is_ok_and(|sealed| sealed == BATCH_SIZE) {
                tokio::time::sleep(SEAL_INTERVAL).await;
            }
        }
    }

    /// Seals a bounded number of pending entries, and returns the head of the tenant's chain.
    pub(crate) async fn head(&self, tenant_id: &TenantId) -> Result<ChainHead, StoreError> {
        for _ in 0..MAX_SEAL_PASSES_BEFORE_READ {
            if self.seal().await.is_ok_and(|sealed| sealed < BATCH_SIZE) {
                break;
            }
        }
        sql::heads(&self.store, &[tenant_id])
            .await?
            .pop()
            .ok_or(StoreError::Unavailable)
    }

    async fn seal(&self) -> Result<usize, StoreError> {
        let mut scans = self.sealing.lock().await;
        let scan = scans.begin(Instant::now());
        let pending = sql::pending(&self.store, scan.lookback).await?;
        let scanned_at = Instant::now();
        let sealed = self.seal_entries(pending).await?;
        scans.finish(scan, sealed < BATCH_SIZE, scanned_at);
        Ok(sealed)
    }

    async fn seal_entries(&self, pending: Vec<PendingAuditEntry>) -> Result<usize, StoreError> {
        let lag = pending
            .first()
            .and_then(|oldest| (chrono::Utc::now() - oldest.at).to_std().ok());
        metrics::gauge!("toolbus_audit_lag_seconds").set(lag.unwrap_or_default());
        if pending.is_empty() {
            return Ok(0);
        }
        let tenants = Vec::from_iter(
            pending
                .iter()
                .map(|each| &each.tenant_id)
                .collect::<BTreeSet<_>>(),
        );
        let heads = sql::heads(&self.store, &tenants).await?;
        let mut heads: HashMap<_, _> = heads
            .into_iter()
            .map(|head| (head.tenant_id.clone(), head))
            .collect();
        let ids = Vec::from_iter(pending.iter().map(|each| each.id));
        let usage = tally_usage(&pending);
        let mut rows = Vec::new();
        let now = format_time(chrono::Utc::now());
        for mut noted in pending {
            let head = heads
                .get_mut(&noted.tenant_id)
                .ok_or(StoreError::Unavailable)?;
            let entry = noted
                .entry
                .take()
                .unwrap_or_else(|| self.masked(self.entry_for_call(noted)));
            rows.push(append(
                &self.vault,
                head,
                serde_json::json!(AuditEntry {
                    sealed_at: Some(now.clone()),
                    ..entry
                }),
            ));
        }
        sql::seal(
            &self.store,
            &ids,
            &rows,
            &Vec::from_iter(heads.into_values()),
            &usage,
        )
        .await?;
        Ok(ids.len())
    }

    /// Starts a walk at the chain's floor, and also returns the floor's sequence number. A floor
    /// without a valid MAC is ignored.
    async fn start_walk(
        &self,
        tenant_id: &TenantId,
        earlier: Option<(i64, Hash)>,
    ) -> Result<(ChainWalk, i64), StoreError> {
        let ChainFloor { seq, link, mark } = sql::floor(&self.store, tenant_id).await?;
        let mut walk = ChainWalk::new(tenant_id, earlier);
        let floor = ChainHead {
            tenant_id: tenant_id.clone(),
            seq,
            link,
        };
        if mark == self.floor_mac(&floor) {
            walk.head = floor;
        }
        let seq = walk.head.seq;
        Ok((walk, seq))
    }

    /// The sequence number of the last entry that retention has removed.
    pub(crate) async fn floor(&self, tenant_id: &TenantId) -> Result<i64, StoreError> {
        Ok(self.start_walk(tenant_id, None).await?.1)
    }

    fn floor_mac(&self, floor: &ChainHead) -> Hash {
        self.vault.hash(
            "audit floor",
            &[
                floor.tenant_id.as_bytes(),
                &floor.seq.to_be_bytes(),
                &floor.link,
            ],
        )
    }

    /// Removes the entries that were sealed before `cutoff`. It stops at one that does not verify,
    /// and so keeps the evidence.
    pub(crate) async fn delete_expired(
        &self,
        cutoff: DateTime<chrono::Utc>,
    ) -> Result<(), StoreError> {
        let cutoff = format_time(cutoff);
        for tenant_id in sql::tenants_with_entries_before(&self.store, &cutoff).await? {
            let (mut walk, mut floor) = self.start_walk(&tenant_id, None).await?;
            loop {
                let rows = sql::range(&self.store, &tenant_id, floor, i64::MAX)
                    .await?
                    .into_iter();
                let is_old = |row: &AuditRow| {
                    row.entry["sealed_at"]
                        .as_str()
                        .is_some_and(|at| *at < *cutoff)
                };
                if let Err(problem) = rows
                    .take_while(is_old)
                    .try_for_each(|row| walk.step(&self.vault, row))
                {
                    tracing::warn!(
                        tenant = tenant_id.as_str(),
                        seq = walk.head.seq + 1,
                        "keeping an audit entry that {problem}"
                    );
                    break;
                }
                if walk.head.seq == floor {
                    break;
                }
                let raised = ChainFloor {
                    seq: walk.head.seq,
                    link: walk.head.link.clone(),
                    mark: self.floor_mac(&walk.head),
                };
                sql::raise_floor(
                    &self.store,
                    &tenant_id,
                    std::mem::replace(&mut floor, raised.seq),
                    &raised,
                )
                .await?;
            }
        }
        Ok(())
    }

    fn entry_for_call(&self, mut call: PendingAuditEntry) -> AuditEntry {
        AuditEntry {
            reason: call
                .take_refusal(&self.store)
                .as_ref()
                .and_then(super::reason),
            at: format_time(call.at),
            action: "call".to_owned(),
            outcome: call.status.unwrap_or_else(|| "unknown".to_owned()),
            actor: Some(super::actor(call.key_id, call.token_id.as_deref())),
            agent_did: call.agent_did,
            user_id: call.user_id,
            project_id: call.project_id,
            subject: call.tool_id,
            tool_version: call.tool_version,
            invocation_id: call.invocation_id,
            code: call.error_code.and_then(|code| code.try_into().ok()),
            ..AuditEntry::default()
        }
    }

    /// Verifies the tenant's whole chain. `earlier` is the sequence number and hash of an entry
    /// that the chain must still hold.
    pub(crate) async fn verify(
        &self,
        tenant_id: &TenantId,
        earlier: Option<(i64, Hash)>,
    ) -> Result<Verification, StoreError> {
        let (mut walk, mut retired) = self.start_walk(tenant_id, earlier.clone()).await?;
        let end = self.head(tenant_id).await?;
        let problem = loop {
            let rows = sql::range(&self.store, tenant_id, walk.head.seq, end.seq).await?;
            // Retention may have deleted the oldest entries during this walk.
            if rows.first().map_or(end.seq, |row| row.seq - 1) > walk.head.seq
                && let (again, floor) = self.start_walk(tenant_id, earlier.clone()).await?
                && floor > walk.head.seq
            {
                walk = again;
                retired = floor;
                continue;
            }
            if rows.is_empty() {
                break walk.finish(&end).err();
            }
            if let Err(problem) = rows
                .into_iter()
                .try_for_each(|row| walk.step(&self.vault, row))
            {
                break Some(problem);
            }
        };
        let ChainWalk {
            head: ChainHead { seq, .. },
            last_hash,
            longest_wait_seconds,
            ..
        } = walk;
        Ok(Verification {
            ok: problem.is_none(),
            entries: seq - retired,
            retired,
            longest_wait_seconds,
            head: (seq > retired).then(|| format!("{seq}:{}", hex::encode(last_hash))),
            first_bad_seq: problem.map(|_| seq + 1),
            problem: problem.map(|problem| format!("entry {} {problem}", seq + 1)),
        })
    }
}

fn append(vault: &Vault, head: &mut ChainHead, mut entry: Value) -> AuditRow {
    // PostgreSQL reorders the fields of JSON, so they are sorted before hashing.
    entry.sort_all_objects();
    head.seq += 1;
    let hash = vault.hash(
        "audit",
        &[
            head.tenant_id.as_bytes(),
            &head.seq.to_be_bytes(),
            &head.link,
            &to_bytes(&entry),
        ],
    );
    head.link = vault.hash("audit link", &[&hash]);
    AuditRow {
        tenant_id: head.tenant_id.clone(),
        seq: head.seq,
        hash,
        entry,
    }
}

/// A verification in progress. `head` is the last entry that verified, so any problem concerns the
/// entry after it.
struct ChainWalk {
    head: ChainHead,
    last_hash: Hash,
    longest_wait_seconds: i64,
    earlier: Option<(i64, Hash)>,
}

impl ChainWalk {
    fn new(tenant_id: &TenantId, earlier: Option<(i64, Hash)>) -> Self {
        Self {
            head: ChainHead {
                tenant_id: tenant_id.clone(),
                seq: 0,
                link: Hash::new(),
            },
            last_hash: Hash::new(),
            longest_wait_seconds: 0,
            earlier,
        }
    }

    fn step(&mut self, vault: &Vault, row: AuditRow) -> Result<(), &'static str> {
        let mut head = self.head.clone();
        let expected = append(vault, &mut head, row.entry);
        if row.seq != expected.seq {
            return Err("is missing");
        }
        if row.hash != expected.hash {
            return Err("has been altered, or does not follow the one before it");
        }
        if self
            .earlier
            .as_ref()
            .is_some_and(|(seq, hash)| *seq == row.seq && *hash != row.hash)
        {
            return Err("is not the one that the given head names");
        }
        let [at, sealed_at] = ["at", "sealed_at"]
            .map(|field| DateTime::parse_from_rfc3339(expected.entry[field].as_str()?).ok());
        let (at, sealed_at) = at.zip(sealed_at).ok_or("lacks its times")?;
        self.longest_wait_seconds = self
            .longest_wait_seconds
            .max((sealed_at - at).num_seconds());
        self.head = head;
        self.last_hash = row.hash;
        Ok(())
    }

    fn finish(&self, end: &ChainHead) -> Result<(), &'static str> {
        let is_cut = self.head != *end
            || self
                .earlier
                .as_ref()
                .is_some_and(|(seq, _)| *seq > self.head.seq);
        if is_cut {
            Err("is missing: the end of the trail has been cut")
        } else {
            Ok(())
        }
    }
}

fn tally_usage(pending: &[PendingAuditEntry]) -> Vec<ProjectUsageDelta> {
    let mut tallies = HashMap::new();
    for call in pending.iter().filter(|call| call.was_admitted) {
        let (Some(project_id), Some(tool_id)) = (&call.project_id, &call.tool_id) else {
            continue;
        };
        let day = call.at.date_naive();
        let agent_did = call.agent_did.as_deref().unwrap_or_default();
        let tally = tallies
            .entry((&call.tenant_id, project_id, day, tool_id, agent_did))
            .or_insert_with(|| ProjectUsageDelta {
                tenant_id: call.tenant_id.clone(),
                project_id: project_id.clone(),
                day,
                tool_id: tool_id.clone(),
                agent_did: agent_did.to_owned(),
                calls: 0,
                failed: 0,
                duration_ms: 0,
            });
        tally.calls += 1;
        tally.failed += i64::from(call.error_code.is_some());
        tally.duration_ms += call.duration_ms;
    }
    tallies.into_values().collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;
    use toolbus_infra::crypto::vault::new_master_key;

    use super::*;

    proptest! {
            #![proptest_config(ProptestConfig {
                rng_seed: RngSeed::Fixed(1),
                failure_persistence: None,
                ..ProptestConfig::default()
            })]

            #[test]
            fn the_first_entry_that_was_tampered_with_is_named(place in 0..8_usize, how in 0..5) {
                let [vault, other] = [(); 2].map(|()| Vault::new(&new_master_key()).unwrap());
                let tenant_id = "t".parse().unwrap();
    let mut walk = ChainWalk::new(&tenant_id, None);
                let mut end = ChainWalk::new(&tenant_id, None).head;
                let mut rows = Vec::new();
                for number in 0..8 {
                    let signer = if how == 0 && number >= place { &other } else { &vault };
                    let at = "2030-01-31T08:00:00Z";
                    let entry = json!({"n": number, "at": at, "sealed_at": at});
                    rows.push(append(signer, &mut end, entry));
                }
                match how {
                    0 => {}
                    1 => rows[place].entry["n"] = json!("changed"),
                    2 => drop(rows.remove(place)),
                    3 => {
                        rows.remove(place);
                        rows[place..].iter_mut().for_each(|row| row.seq -= 1);
                        end.seq -= 1;
                    }
                    _ => {
                        rows.truncate(place);
                        end.seq = place as i64;
                        end.link = rows.last().map_or(vec![0], |row| row.hash.clone());
                    }
                }
                let walked = rows.into_iter().try_for_each(|row| walk.step(&vault, row));
                let walked = walked.and_then(|()| walk.finish(&end));
                prop_assert_eq!((walked.is_err(), walk.head.seq), (true, place as i64));
            }
        }
}
