//! The fleet's settings, and how its rules join the policy.

use std::path::PathBuf;

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use xdpd_abi::tables::{MAX_CONTINUE_RULES, MAX_RULES, MAX_TESTED_RULES};

use crate::action::Action;
use crate::error::{Result, bail, error};
use crate::layers::{Layers, MAX_PROGRAMS};
use crate::name::Name;
use crate::policy::Policy;
use crate::rule::Rule;
use crate::targets::Mode;
use crate::text::AnyOf;
use crate::url::Url;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fleet {
    pub endpoints: AnyOf<Url>,
    pub prefix: Option<String>,
    pub name: Option<Name>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password_file: Option<PathBuf>,
}

impl Fleet {
    /// Without a slash at its end.
    pub fn prefix(&self) -> &str {
        self.prefix.as_deref().unwrap_or("/xdpd").trim_end_matches('/')
    }

    pub fn validate(&self) -> Result<()> {
        let refuse_if = |is_wrong: bool, key, cause: &str| match is_wrong {
            true => Err(error!(Invalid, "fleet: {cause}").at(&["fleet", key])),
            false => Ok(()),
        };
        let is_more = |url: &Url| url.to_string().trim_end_matches('/') != url.origin();
        let cause = "write each endpoint like https://etcd.example:2379";
        refuse_if(self.endpoints.iter().any(is_more), "endpoints", cause)?;
        let has_tls = self.ca.is_some() || self.cert.is_some();
        let cause = "with ca or cert, each endpoint has to begin with https";
        refuse_if(has_tls && !self.endpoints.iter().all(Url::is_https), "endpoints", cause)?;
        refuse_if(self.cert.is_some() != self.key.is_some(), "cert", "cert and key go together")?;
        let cause = "user and password_file go together";
        refuse_if(self.user.is_some() != self.password_file.is_some(), "user", cause)?;
        refuse_if(self.prefix().is_empty(), "prefix", "give a prefix like /xdpd")
    }
}

/// Whether a rule counts against a limit.
type Counts = fn(&Rule) -> bool;

impl Layers {
    /// Puts them between the runtime's and the file's. One that does not fit this host is left out,
    /// so that it holds up neither the others nor a local change.
    pub(crate) fn add_fleet_rules(&self, policy: &mut Policy) {
        if self.fleet.is_empty() {
            return;
        }
        let kinds: [(Counts, usize); 3] = [
            (|_| true, MAX_RULES),
            (|rule| rule.action == Action::Continue, MAX_CONTINUE_RULES),
            (Rule::is_tested, MAX_TESTED_RULES),
        ];
        let mut counts = kinds.map(|(is, _)| policy.rules.iter().filter(|it| is(it)).count());
        let taken: HashSet<&Name> = policy.rules.iter().map(|rule| &rule.name).collect();
        let (mut programs, mut fitting, mut left_out) = (policy.programs(), Vec::new(), Vec::new());
        let mut admit = |rule| {
            let rule: &Rule = rule;
            if taken.contains(&rule.name) {
                bail!(Exists, "rule {}: this host has a rule of that name", rule.name);
            }
            self.check_rule(policy, rule)?;
            let generic = policy.interfaces.iter().filter(|(_, it)| it.mode() == Mode::Generic);
            for (name, _) in generic.filter(|(name, _)| policy.applies(rule, name)) {
                rule.check_mark_in_generic_mode(name)?;
            }
            let program = if let Action::Program(name) = &rule.action { Some(name) } else { None };
            if kinds.iter().zip(counts).any(|(&(is, most), count)| is(rule) && count >= most)
                || program
                    .is_some_and(|it| programs.len() >= MAX_PROGRAMS && !programs.contains(it))
            {
                bail!(Exhausted, "rule {}: this host has no room for it; remove some", rule.name);
            }
            programs.extend(program);
            kinds.iter().zip(&mut counts).for_each(|((is, _), count)| *count += is(rule) as usize);
            Ok(())
        };
        for rule in self.fleet.iter() {
            match admit(rule) {
                Ok(()) => fitting.push(rule.clone()),
                Err(cause) => left_out.push(cause.message),
            }
        }
        let position = self.runtime.policy.rules.len();
        policy.rules.splice(position..position, fitting);
        policy.left_out = left_out;
    }
}
