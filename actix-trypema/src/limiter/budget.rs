use std::{sync::Arc, time::Duration};

use super::{block_lengths, charge::Hook};
use crate::{
    error::{ConfigError, ParseLimitError},
    key::Namespace,
    limit::{Limit, MAX_AT_ONCE, Rule, Strategy},
    record::Terms,
};

/// What a limiter counts, and how.
#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "they are the options of the attribute")]
pub struct Budget {
    pub namespace: Arc<str>,
    /// The shortest window comes first, and `AtOnce` last.
    pub rules: Vec<Rule>,
    /// Its rules before any registry's limit.
    pub written: Vec<Rule>,
    /// Whether each request brings a whole `Limit`.
    pub has_plan: bool,
    pub strategy: Strategy,
    pub max_delay: Option<Duration>,
    pub block_for: Option<Vec<Duration>>,
    pub backend_timeout: Duration,
    pub permissive: bool,
    pub cost: u64,
    /// Whether a cost was given, in any form.
    pub has_cost: bool,
    /// Whether the cost is an estimate, which an `ActualCost` replaces.
    pub reserves: bool,
    pub on_charge: Vec<Hook>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            namespace: Arc::default(),
            rules: Vec::new(),
            written: Vec::new(),
            has_plan: false,
            strategy: Strategy::default(),
            max_delay: None,
            block_for: None,
            backend_timeout: Duration::from_millis(200),
            permissive: false,
            cost: 1,
            has_cost: false,
            reserves: false,
            on_charge: Vec::new(),
        }
    }
}

impl Budget {
    /// The rules of a limit that comes with a request, if they can be enforced.
    pub(crate) fn check_plan<'a>(&self, plan: &'a Limit) -> Result<&'a [Rule], ConfigError> {
        let rules = plan.checked(true)?;
        rules.iter().try_for_each(|rule| self.check_strategy(rule)).map(|()| rules)
    }

    fn check_strategy(&self, rule: &Rule) -> Result<(), ConfigError> {
        match self.strategy {
            Strategy::Suppressed if rule.kind.is_calendar() => Err(ConfigError::SuppressedCalendar),
            Strategy::Suppressed if rule.kind.is_bucket() => Err(ConfigError::Incompatible(
                "`Strategy::Suppressed` sheds by the load in a sliding window, so it cannot serve a token bucket",
            )),
            _ => Ok(()),
        }
    }

    fn check_rule(&self, rule: &Rule, rules: &[Rule]) -> Result<(), ConfigError> {
        self.check_strategy(rule)?;
        let (is_window, size) = (rule.kind.is_window(), rule.size());
        if rule.refuses_all(rules) {
            Err(ConfigError::ZeroLimit)
        } else if !is_window && size > Some(MAX_AT_ONCE) {
            Err(ConfigError::TooManyConcurrent)
        } else if let Some(reason) = rule.fault() {
            Err(ParseLimitError::new(&rule.to_string(), reason).into())
        } else if is_window && size.is_some_and(|size| (1..self.cost).contains(&size)) {
            Err(ConfigError::CostAboveLimit)
        } else {
            Ok(())
        }
    }

    /// Checks that its options can work together, under these rules.
    pub(crate) fn check(&self, rules: &[Rule]) -> Result<Terms, ConfigError> {
        let namespace = Namespace::new(&self.namespace)?;
        rules.iter().try_for_each(|rule| self.check_rule(rule, rules))?;
        if let Some(delay) = self.max_delay {
            ConfigError::check_duration("max_delay", delay)?;
            if self.strategy == Strategy::Suppressed || self.block_for.is_some() {
                return Err(ConfigError::Incompatible(
                    "`max_delay` has a request wait for room, which shedding does not foretell and a block takes away",
                ));
            }
        }
        let Self { strategy, backend_timeout: timeout, permissive: is_shadow, .. } = *self;
        ConfigError::check_duration("backend_timeout", timeout)?;
        let block_for = self.block_for.as_deref().map_or(Ok(&[][..]), block_lengths::check)?;
        let is_metered = !self.on_charge.is_empty();
        Ok(Terms { namespace, strategy, block_for, timeout, is_shadow, is_metered })
    }

    /// Its written rules, with `configured` in place of the constant ones.
    pub(crate) fn rules_with(&self, configured: &[Rule]) -> Result<Vec<Rule>, ConfigError> {
        if self.has_plan {
            return Err(ConfigError::Incompatible(
                "the namespace's limit comes with each request, so the registry cannot give it one",
            ));
        }
        let rules = Rule::overlay(&self.written, configured);
        match rules.windows(2).find(|pair| pair[0].kind.seconds() == pair[1].kind.seconds()) {
            Some(pair) => Err(ConfigError::WindowConflict(pair[0].kind.to_string())),
            None => Ok(rules),
        }
    }
}
