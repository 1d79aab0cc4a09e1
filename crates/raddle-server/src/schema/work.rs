//! Bounds the work of compiling a schema before it is begun, since it cannot be stopped.
//!
//! llguidance limits its steps, but not what one step copies. Where two schemas apply to one value, it copies each into
//! every alternative of the other, with references written out, so a few kilobytes can double forty times.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Map, Value};

use super::items;
use super::numbers::{self, Divisor};

/// How many times their own limit the schemas of a request may come to, when they are written out.
const MAX_GROWTH: usize = 64;

/// What each schema counts for, besides its texts.
const NODE_BYTES: f64 = 16.0;

/// What a byte of a pattern counts for. Five can name a class of hundreds of ranges.
const PATTERN_WEIGHT: f64 = 256.0;

/// What it counts for to show that two of `patternProperties` never match one name.
const PATTERN_PAIR_BYTES: f64 = 4096.0;

/// The pairs of a `oneOf`'s parts that are compared for the price of a byte.
const COMPARISONS_PER_BYTE: f64 = 64.0;

/// For each property of an object it hashes all the later ones, of which this many cost as much as a byte.
const HASHES_PER_BYTE: f64 = 8.0;

const MULTIPLYING: &str = "what allOf, or keywords beside anyOf, oneOf, enum or $ref, multiply out to";

/// The work that a request's schemas may still take, in bytes written out. Floats do not overflow.
pub(crate) struct Budget {
    limit: f64,
    spent: f64,
}

impl Budget {
    pub fn for_bytes(schema_bytes: usize) -> Self {
        Self { limit: schema_bytes.saturating_mul(MAX_GROWTH) as f64, spent: 0.0 }
    }

    fn spend(&mut self, bytes: f64, cause: &str) -> Result<(), String> {
        self.spent += bytes;
        if self.spent <= self.limit { Ok(()) } else { Err(format!("it would take too long to compile, for {cause}")) }
    }
}

/// Upper bounds for a schema with its references written out.
#[derive(Clone, Copy)]
struct Bulk {
    bytes: f64,
    /// The copies that it makes of any part of a schema that it meets.
    ways: f64,
    /// Its bytes that apply to properties of any name, and so are copied for each that it meets.
    wild_bytes: f64,
    has_divisor: bool,
}

impl Bulk {
    const ANY: Self = Self { bytes: NODE_BYTES, ways: 1.0, wild_bytes: 0.0, has_divisor: false };

    /// With a part that applies to another value.
    fn beside(self, other: Self) -> Self {
        Self {
            bytes: self.bytes + other.bytes,
            ways: self.ways.max(other.ways),
            wild_bytes: self.wild_bytes + other.wild_bytes,
            has_divisor: self.has_divisor || other.has_divisor,
        }
    }

    /// With a part that may meet what it does too.
    fn or(self, other: Self) -> Self {
        Self { ways: self.ways + other.ways, ..self.beside(other) }
    }

    /// A constant: each item of a list meets the other side's `items`.
    fn of_constant(value: &Value) -> Self {
        let text = |text: &str| Self { bytes: NODE_BYTES + text.len() as f64, ..Self::ANY };
        match value {
            Value::Array(items) => items.iter().map(Self::of_constant).reduce(Self::or).unwrap_or(Self::ANY),
            Value::Object(fields) => {
                fields.iter().map(|(name, it)| text(name).beside(Self::of_constant(it))).fold(Self::ANY, Self::beside)
            }
            _ => text(value.as_str().unwrap_or_default()),
        }
    }
}

/// A schema with its named properties apart, since each meets only the one of its name.
#[derive(Clone)]
struct Parts<'a> {
    named: BTreeMap<&'a str, Bulk>,
    rest: Bulk,
}

impl Parts<'_> {
    fn whole(&self) -> Bulk {
        self.named.values().copied().fold(self.rest, Bulk::beside)
    }

    /// Whether nothing but a property of the same name copies a property that it meets.
    fn is_plain(&self) -> bool {
        self.rest.ways == 1.0 && self.rest.wild_bytes == 0.0
    }
}

impl From<Bulk> for Parts<'_> {
    fn from(rest: Bulk) -> Self {
        Self { named: BTreeMap::new(), rest }
    }
}

/// Checks the work and the numbers of every schema that llguidance would reach from `root`.
pub(super) fn survey(root: &Value, budget: &mut Budget) -> Result<(), String> {
    let recursion = Bulk { bytes: root.to_string().len() as f64, has_divisor: true, ..Bulk::ANY };
    let mut survey = Survey { root, budget, recursion, references: HashMap::new(), tally: Tally::default() };
    survey.schema(root)?;
    let Tally { divisors, divisors_meet, patterns, properties, counts_properties } = survey.tally;
    budget.spend(PATTERN_PAIR_BYTES * (patterns as f64).powi(2), "its many patternProperties")?;
    if counts_properties {
        // It then goes through the object once for each property that could be the one that is there.
        budget.spend((properties as f64).powi(3) / HASHES_PER_BYTE, "minProperties or maxProperties among so many")?;
    }
    if divisors_meet { numbers::check_together(&divisors) } else { Ok(()) }
}

struct Survey<'a> {
    root: &'a Value,
    budget: &'a mut Budget,
    /// Stands for a reference within its own target.
    recursion: Bulk,
    references: HashMap<&'a str, Parts<'a>>,
    tally: Tally,
}

/// What counts for the whole document, since its parts may be merged.
#[derive(Default)]
struct Tally {
    divisors: Vec<Divisor>,
    divisors_meet: bool,
    patterns: usize,
    properties: usize,
    counts_properties: bool,
}

impl<'a> Survey<'a> {
    /// What is malformed counts as nothing, and llguidance refuses it.
    fn parts(&mut self, schema: &'a Value) -> Result<Parts<'a>, String> {
        let Value::Object(keywords) = schema else { return Ok(Bulk::ANY.into()) };
        let mut factors = self.own(keywords)?;
        for (keyword, value) in keywords {
            match keyword.as_str() {
                "const" | "enum" => {
                    numbers::check_exact(keyword, value)?;
                    factors.push(Bulk::of_constant(value).into());
                }
                "allOf" => items(value).try_for_each(|schema| self.parts(schema).map(|parts| factors.push(parts)))?,
                "anyOf" | "oneOf" => {
                    let union = self.each(items(value))?.into_iter().reduce(Bulk::or).unwrap_or(Bulk::ANY);
                    if keyword == "oneOf" {
                        self.budget.spend(union.bytes * union.ways / COMPARISONS_PER_BYTE, "the size of a oneOf")?;
                    }
                    factors.push(union.into());
                }
                "$ref" => factors.push(self.reference(value.as_str().unwrap_or_default())?),
                _ => {}
            }
        }
        let mut factors = factors.into_iter();
        let first = factors.next().unwrap_or(Bulk::ANY.into());
        factors.try_fold(first, |all, factor| self.merge(all, factor))
    }

    fn schema(&mut self, schema: &'a Value) -> Result<Bulk, String> {
        Ok(self.parts(schema)?.whole())
    }

    fn each(&mut self, schemas: impl Iterator<Item = &'a Value>) -> Result<Vec<Bulk>, String> {
        schemas.map(|schema| self.schema(schema)).collect()
    }

    /// The schemas that an object holds, each with the bytes of its name.
    fn by_name(&mut self, schemas: &'a Value) -> Result<BTreeMap<&'a str, Bulk>, String> {
        let entry = |(name, schema): (&'a String, _)| {
            let bulk = self.schema(schema)?;
            Ok((name.as_str(), Bulk { bytes: bulk.bytes + name.len() as f64, ..bulk }))
        };
        schemas.as_object().into_iter().flatten().map(entry).collect()
    }

    /// The keywords that bring no other schema to the same value, if there are any, and then its `patternProperties`.
    fn own(&mut self, keywords: &'a Map<String, Value>) -> Result<Vec<Parts<'a>>, String> {
        let (mut own, mut properties, mut patterned) = (None::<Bulk>, BTreeMap::new(), None);
        for (keyword, value) in keywords {
            let plain = Bulk::ANY;
            let part = match keyword.as_str() {
                "properties" => {
                    properties = self.by_name(value)?;
                    self.tally.properties += properties.len();
                    Bulk { bytes: NODE_BYTES + (properties.len() as f64).powi(2) / HASHES_PER_BYTE, ..plain }
                }
                "patternProperties" => {
                    let patterns = self.by_name(value)?;
                    self.tally.patterns += patterns.len();
                    patterns.keys().try_for_each(|pattern| self.pattern(pattern))?;
                    let all = patterns.into_values().fold(plain, Bulk::beside);
                    patterned = Some(Bulk { wild_bytes: all.bytes + all.wild_bytes, ..all }.into());
                    continue;
                }
                "additionalProperties" if value.is_object() => {
                    self.schema(value).map(|it| Bulk { wild_bytes: it.bytes + it.wild_bytes, ..it })?
                }
                "items" | "prefixItems" | "additionalItems" => {
                    self.each(items(value))?.into_iter().reduce(Bulk::or).unwrap_or(plain)
                }
                "multipleOf" => {
                    self.tally.divisors.push(Divisor::new(value)?);
                    Bulk { has_divisor: true, ..plain }
                }
                "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" => {
                    numbers::check_exact(keyword, value).map(|()| plain)?
                }
                "minProperties" | "maxProperties" => {
                    self.tally.counts_properties = true;
                    plain
                }
                "pattern" => {
                    self.pattern(value.as_str().unwrap_or_default())?;
                    Bulk::of_constant(value)
                }
                "type" if items(value).collect::<HashSet<_>>().len() < items(value).count() => {
                    return Err(format!("type names a type twice in {value}"));
                }
                "required" => Bulk { ways: 1.0, ..Bulk::of_constant(value) },
                "type" | "format" | "additionalProperties" | "minLength" | "maxLength" | "minItems" | "maxItems" => {
                    plain
                }
                _ => continue,
            };
            own = Some(own.map_or(part, |own| own.beside(part)));
        }
        Ok(own.map(|rest| Parts { named: properties, rest }).into_iter().chain(patterned).collect())
    }

    fn pattern(&mut self, pattern: &str) -> Result<(), String> {
        self.budget.spend(PATTERN_WEIGHT * pattern.len() as f64, "the size of its patterns")
    }

    /// Follows a reference as llguidance does, with no escapes.
    fn reference(&mut self, reference: &'a str) -> Result<Parts<'a>, String> {
        if let Some(known) = self.references.get(reference) {
            return Ok(known.clone());
        }
        self.references.insert(reference, self.recursion.into());
        let step = |value: &'a Value, name: &str| match value {
            Value::Array(items) => items.get(name.parse::<usize>().ok()?),
            _ => value.get(name),
        };
        let target = match reference.strip_prefix("#/").unwrap_or_default() {
            "" => Some(self.root),
            path => path.split('/').try_fold(self.root, step),
        };
        let parts = target.map_or(Ok(Bulk::ANY.into()), |target| self.parts(target))?;
        self.references.insert(reference, parts.clone());
        Ok(parts)
    }

    /// Two schemas that apply to one value.
    fn merge(&mut self, a: Parts<'a>, b: Parts<'a>) -> Result<Parts<'a>, String> {
        if !(a.is_plain() && b.is_plain()) {
            return self.meet(a.whole(), b.whole()).map(Parts::from);
        }
        // Even a property that meets no other is copied once.
        self.budget.spend(a.named.values().chain(b.named.values()).map(|it| it.bytes).sum(), MULTIPLYING)?;
        let mut named = a.named;
        for (name, theirs) in b.named {
            let both = named.get(name).map_or(Ok(theirs), |&ours| self.meet(ours, theirs))?;
            named.insert(name, both);
        }
        Ok(Parts { named, rest: self.meet(a.rest, b.rest)? })
    }

    /// The same, where any part of one may meet any of the other.
    fn meet(&mut self, a: Bulk, b: Bulk) -> Result<Bulk, String> {
        let within = |a: Bulk, b: Bulk| b.ways * (a.bytes + a.wild_bytes * b.bytes / NODE_BYTES);
        let bytes = within(a, b) + within(b, a);
        self.budget.spend(bytes, MULTIPLYING)?;
        self.tally.divisors_meet |= a.has_divisor && b.has_divisor;
        let wild_bytes = a.wild_bytes * b.ways + b.wild_bytes * a.ways;
        Ok(Bulk { bytes, ways: a.ways * b.ways, wild_bytes, ..a.beside(b) })
    }
}
