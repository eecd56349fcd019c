//! Tokens, quotas and settings.

use std::collections::BTreeSet;

use gpupool_pool::{
    Caller, Cause, Code, Id, NewToken, Problem, Quota, Role, Settings, SettingsChange, TokenInfo,
};

use super::checks::{self, LONGEST_TIME, ensure};
use super::{Change, Pool, TokenRecord, Weight, gpus, words};

const MAX_TOKENS: usize = 100_000;

impl Pool {
    pub fn caller(&self, hash: &str) -> Option<Caller> {
        let token = self.tokens.get(hash)?;
        Some(Caller { token: token.id, name: token.name.clone(), role: token.role })
    }

    pub fn create_token(&mut self, new: &NewToken, hash: String) -> Result<Id, Problem> {
        checks::name("a token's name", &new.name)?;
        self.can_save()?;
        if self.tokens.len() >= MAX_TOKENS {
            return Err(
                Code::Conflict.because(format!("there are {MAX_TOKENS} tokens; revoke some"))
            );
        }
        let (id, name, role) = (self.new_id(), new.name.clone(), new.role);
        tracing::info!(token = %id, name, %role, "created a token");
        let record = TokenRecord { id, hash: hash.clone(), name, role, created: self.now };
        self.save(Change::Token(record.clone()));
        self.tokens.insert(hash, record);
        Ok(id)
    }

    pub fn tokens(&self) -> Vec<TokenInfo> {
        let mut tokens = Vec::from_iter(self.tokens.values());
        tokens.sort_by_key(|token| (token.created, token.id));
        let info = |token: &TokenRecord| TokenInfo {
            id: token.id,
            name: token.name.clone(),
            role: token.role,
            created_at: token.created / 1000,
        };
        tokens.into_iter().map(info).collect()
    }

    pub fn revoke_token(&mut self, id: Id) -> Result<(), Problem> {
        let token = self.tokens.values().find(|token| token.id == id).cloned();
        let token = token.ok_or_else(|| Code::NotFound.because(format!("no token is {id}")))?;
        if !self.tokens.values().any(|other| other.role == Role::Admin && other.id != id) {
            return Err(
                Code::Conflict.because("that is the last admin token; create another first")
            );
        }
        tracing::info!(token = %id, name = token.name, "revoked a token");
        self.tokens.remove(&token.hash);
        self.save(Change::ForgetToken(id));
        let leases = self.leases.values().filter(|lease| lease.record.tokens.contains(&id));
        for lease in Vec::from_iter(leases.map(|lease| lease.record.id)) {
            self.end(lease, Cause::Revoked, "its token was revoked".into());
        }
        let nodes = self.nodes.iter().filter(|(_, node)| node.record.token == id && !node.lost);
        for name in Vec::from_iter(nodes.map(|(name, _)| name.clone())) {
            self.lose_node(&name, "had its token revoked");
        }
        self.settle();
        Ok(())
    }

    pub fn quotas(&self, caller: &Caller) -> Vec<Quota> {
        if caller.role != Role::Admin {
            return vec![self.quota(&caller.name)];
        }
        let users = self.tokens.values().filter(|token| token.role != Role::Node);
        let users = BTreeSet::from_iter(users.map(|token| &token.name).chain(self.quotas.keys()));
        users.into_iter().map(|user| self.quota(user)).collect()
    }

    fn quota(&self, user: &str) -> Quota {
        let limit = self.quotas.get(user).copied().map(gpus);
        Quota { user: user.to_owned(), gpus: limit, in_use: gpus(self.used_by(user)) }
    }

    pub(super) fn known_user(&self, user: &str) -> Result<(), Problem> {
        let known = |token: &TokenRecord| token.name == user && token.role != Role::Node;
        if !self.quotas.contains_key(user) && !self.tokens.values().any(known) {
            return Err(Code::NotFound.because(format!("no user is {user}; create a token first")));
        }
        Ok(())
    }

    pub(super) fn used_by(&self, user: &str) -> Weight {
        self.in_use.get(user).copied().unwrap_or_default()
    }

    /// Leases that the user has already go on. Requests that could now never be met are ended.
    pub fn set_quota(&mut self, user: &str, limit: Option<f64>) -> Result<Quota, Problem> {
        checks::name("a user's name", user)?;
        ensure(limit.is_none_or(|it| (0.0..=1e6).contains(&it)), "gpus must be from 0 to 1000000")?;
        self.known_user(user)?;
        #[expect(clippy::cast_possible_truncation, reason = "its range was just checked")]
        let limit = limit.map(|limit| (limit * 1000.0).round() as Weight);
        match limit {
            Some(limit) => self.quotas.insert(user.to_owned(), limit),
            None => self.quotas.remove(user),
        };
        tracing::info!(user, gpus = limit.map(gpus), "set a quota");
        self.save(Change::Quota(user.to_owned(), limit));
        for id in Vec::from_iter(self.queue.values().copied()) {
            let lease = &self.leases[&id].record;
            if let Err(problem) = self.within_quota(&lease.user, lease.weight) {
                self.end(id, Cause::NotGranted, problem.message);
            }
        }
        self.schedule_due = true;
        self.settle();
        Ok(self.quota(user))
    }

    pub(super) fn within_quota(&self, user: &str, weight: Weight) -> Result<(), Problem> {
        match self.quotas.get(user) {
            Some(quota) if weight > *quota => Err(Code::Impossible.because(format!(
                "the request is for {}, and the quota of {user} is {}",
                words::weight(weight),
                words::weight(*quota)
            ))),
            _ => Ok(()),
        }
    }

    pub fn settings(&self) -> Settings {
        self.settings.clone()
    }

    pub fn change_settings(&mut self, change: &SettingsChange) -> Result<Settings, Problem> {
        let times = [change.longest_ms, change.idle_ms, change.warning_ms];
        ensure(
            times.iter().flatten().all(|time| *time <= LONGEST_TIME),
            "a time is over 10 years",
        )?;
        let old = &self.settings;
        let new = Settings {
            longest_ms: change.longest_ms.unwrap_or(old.longest_ms),
            idle_ms: change.idle_ms.unwrap_or(old.idle_ms),
            warning_ms: change.warning_ms.unwrap_or(old.warning_ms),
            spares: change.spares.unwrap_or(old.spares),
        };
        tracing::info!(settings = ?new, "changed the settings");
        if new.longest_ms != old.longest_ms {
            self.renew_orders();
        }
        self.save(Change::Settings(new.clone()));
        self.settings = new;
        self.spares_due = true;
        self.settle();
        Ok(self.settings())
    }
}
