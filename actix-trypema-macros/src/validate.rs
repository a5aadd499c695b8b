//! The mistakes that lie between options.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Expr, ExprPath, Ident, PatIdent, Signature, visit::Visit};

use crate::{
    errors::Errors,
    options::{Amount, Key, Mentioned, Options, Rate, UNITS, Window},
};

pub fn check(options: &mut Options, mentioned: &Mentioned, errors: &mut Errors) {
    check_presence(options, mentioned, errors);
    if options.configured.is_some() {
        let constants =
            options.rates.iter().filter(|rate| rate.is_timed() && rate.limit.arg().is_none());
        for name in constants.map(|rate| &rate.name).chain(mentioned.get("window")) {
            errors.at(name, format!("the registry's windows would replace this; remove `{name}`, or `limit = configured` to keep it as a default"));
        }
    }

    if options.plan.is_some() {
        for rate in
            options.rates.iter().filter(|rate| rate.is_timed() || rate.limit.arg().is_some())
        {
            let name = &rate.name;
            errors.at(name, format!("the `Limit` from `arg(..)` would replace this; put `{name}` in that limit, or in an attribute of its own"));
        }
    }

    options.rates.sort_by_key(|rate| (!rate.is_timed(), rate.seconds()));
    for (first, second) in options.rates.iter().zip(options.rates.iter().skip(1)) {
        if first.seconds() == second.seconds() {
            let message =
                format!("`{}` already limits this window; remove one of them", first.name);
            errors.at(&second.name, message);
        }
    }

    let literal = |amount: &Amount| match amount {
        Amount::Constant(_, value) => *value,
        Amount::Computed(_) | Amount::Arg(_) => None,
    };
    let lowest = options
        .rates
        .iter()
        .filter(|rate| rate.is_timed())
        .enumerate()
        .filter_map(|(index, rate)| match &options.burst {
            Some((_, burst)) if index == 0 => literal(burst),
            _ => literal(&rate.limit),
        })
        .filter(|&limit| limit > 0)
        .min();
    if let (Some(Amount::Constant(tokens, Some(cost))), Some(limit)) = (&options.cost, lowest)
        && *cost > limit
    {
        let fix = "so every request would be refused; lower the cost or raise the limit";
        errors.at(tokens, format!("a cost of {cost} is above the limit of {limit}, {fix}"));
    }

    for rate in options.rates.iter().filter(|rate| literal(&rate.limit) == Some(0)) {
        if !options.takes_credit(rate) {
            let message = "a limit of 0 would refuse every request, as credit pays only for the longest \
                           calendar window; make it at least 1";
            errors.at(&rate.name, message);
        }
    }

    if let Some((align, _)) = &options.align
        && !UNITS.iter().any(|(unit, _)| mentioned.contains_key(unit))
    {
        let message = "`align` turns the `per_*` windows into calendar ones, and there is none here; \
                       add one such as `per_day = 1000`, or remove `align`";
        errors.at(align, message);
    }
    let has_rate = |rate: &Rate| rate.is_timed() && !options.is_calendar(rate);
    if let Some((burst, _)) = &options.burst
        && (options.configured.is_some() || !options.rates.first().is_some_and(has_rate))
    {
        let message = "`burst` makes the shortest window a token bucket, so that must be written here and \
                       not follow the calendar; add one such as `per_minute = 300`, or remove `burst`";
        errors.at(burst, message);
    }
    if let (Some(delay), Some(_)) = (options.duration("max_delay"), options.duration("block_for")) {
        errors.at(
            delay,
            "a request that must wait would start the block; remove `max_delay` or `block_for`",
        );
    }
    if options.strategy.as_ref().is_some_and(|strategy| strategy.word == "suppressed") {
        check_suppressed(options, errors);
    }
}

fn check_suppressed(options: &Options, errors: &mut Errors) {
    let mut refuse = |tokens: &Ident, cannot: &str, option: &str| {
        let fix = format!("remove `{option}` or use `strategy = absolute`");
        errors.at(
            tokens,
            format!(
                "`strategy = suppressed` sheds by the load offered, so it cannot {cannot}; {fix}"
            ),
        );
    };
    if let Some(count) = options.count.as_ref().filter(|count| count.word != "all") {
        refuse(&count.word, "give a request's cost back", "count");
    }
    if let Some((burst, _)) = &options.burst {
        refuse(burst, "fill a token bucket", "burst");
    }
    if let Some(delay) = options.duration("max_delay") {
        refuse(delay, "tell how long a request must wait", "max_delay");
    }
    if let Some(reserve) = &options.reserve {
        refuse(reserve, "change a request's cost", "reserve");
    }
    if let Some(rate) = options.rates.iter().find(|rate| options.is_calendar(rate)) {
        let is_in_months = rate.window.is_some_and(Window::is_in_months);
        let option = if is_in_months { rate.name.to_string() } else { "align".into() };
        refuse(&rate.name, "follow the calendar", &option);
    }
}

fn check_presence(options: &Options, mentioned: &Mentioned, errors: &mut Errors) {
    let mut missing = |message| errors.add(syn::Error::new(Span::call_site(), message));
    if !mentioned.contains_key("namespace") {
        missing("a namespace is missing; name the budget with one such as `namespace = \"login\"`");
    }
    let has_unit = UNITS.iter().any(|(unit, _)| mentioned.contains_key(unit));
    match (mentioned.get("limit"), mentioned.get("window")) {
        _ if options.configured.is_some() || options.plan.is_some() => {}
        (Some(limit), None) => {
            errors.at(limit, "`limit` needs a `window`; add one such as `window = \"15m\"`");
        }
        (None, Some(window)) => {
            errors.at(window, "`window` needs a `limit`; add one such as `limit = 100`");
        }
        (None, None) if !has_unit && mentioned.contains_key("concurrent") => {
            // They would be accepted, and do nothing.
            for name in ["cost", "count", "block_for", "strategy", "remaining_header"]
                .iter()
                .filter_map(|it| mentioned.get(it))
            {
                errors.at(name, format!("`{name}` is about rates, and `concurrent` is not one; add a rate, or remove `{name}`"));
            }
        }
        (None, None) if !has_unit => missing(
            "a rate is missing; add `per_second`, `per_minute`, `per_hour`, `per_day`, `per_week`, `per_month` or \
             `per_year`, as in `per_minute = 60`, or `limit` with `window`",
        ),
        _ => {}
    }
}

/// An attribute's options are one `static` for all instances of a function, so outside `arg(..)`
/// they cannot depend on `Self` or a generic parameter.
pub fn check_static(options: &Options, signature: &Signature, errors: &mut Errors) {
    let generics = &signature.generics;
    let amounts = options.rates.iter().map(|rate| &rate.limit).chain(&options.cost);
    let constants = amounts.chain(options.burst.iter().map(|(_, burst)| burst)).filter_map(
        |amount| match amount {
            Amount::Constant(expr, _) | Amount::Computed(expr) => Some(expr),
            Amount::Arg(_) => None,
        },
    );
    let mut parameters = Parameters { names: Vec::new(), errors };
    signature.inputs.iter().for_each(|input| parameters.visit_fn_arg(input));
    constants.clone().for_each(|expr| parameters.visit_expr(expr));

    let extractor = options.key.iter().filter_map(|(key, _)| match key {
        Key::Extractor(expr) => Some(expr),
        _ => None,
    });
    let choices = options.on_error.iter().chain(&options.count);
    let expressions = constants
        .chain(extractor)
        .chain(choices.filter_map(|choice| choice.argument.as_ref()))
        .chain(&options.responder)
        .chain(&options.exclude);

    let types = generics.type_params().map(|parameter| parameter.ident.to_string());
    let consts = generics.const_params().map(|parameter| parameter.ident.to_string());
    let names: Vec<_> = types.chain(consts).chain(["Self".to_owned()]).collect();
    find_names(expressions.map(Expr::to_token_stream).collect(), &names, errors);
}

/// Collects a handler's parameters, and then reports where an expression names one.
struct Parameters<'a> {
    names: Vec<Ident>,
    errors: &'a mut Errors,
}

impl Visit<'_> for Parameters<'_> {
    fn visit_pat_ident(&mut self, pattern: &PatIdent) {
        self.names.push(pattern.ident.clone());
    }

    fn visit_expr(&mut self, expr: &Expr) {
        // These can bind names of their own.
        if !matches!(expr, Expr::Block(_) | Expr::Closure(_) | Expr::If(_) | Expr::Match(_)) {
            syn::visit::visit_expr(self, expr);
        }
    }

    fn visit_expr_path(&mut self, expr: &ExprPath) {
        if let Some(name) = expr.path.get_ident().filter(|name| self.names.contains(name)) {
            self.errors.at(
                name,
                format!("`{name}` is known only in a request; put this value in `arg(..)`"),
            );
        }
    }
}

fn find_names(tokens: TokenStream, names: &[String], errors: &mut Errors) {
    for token in tokens {
        match token {
            TokenTree::Group(group) => find_names(group.stream(), names, errors),
            TokenTree::Ident(name) if names.contains(&name.to_string()) => errors.at(
                &name,
                format!(
                    "options are fixed once for the whole program, so they cannot use `{name}`; \
                     name the type itself, or put a limit, cost or key in `arg(..)`"
                ),
            ),
            _ => {}
        }
    }
}
