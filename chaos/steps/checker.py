"""Compares the orders, charges and mails with each other and with what clients were told. It imports nothing."""


class Evidence:
    """A run in plain values. An answer is the body of a 201: the ids of an order, a charge and a mail."""

    def __init__(self, lease):
        self.lease = lease
        self.keys = []
        self.never_retried = set()
        # While the faults went on: key -> {answer}, process id -> when it was killed, and [(process id, from, until)].
        self.told = {}
        self.killed = {}
        self.frozen = []
        # Once the workers had come to rest: key -> [id], key -> [id] and key -> [Mail].
        self.orders = {}
        self.charges = {}
        self.mails = {}
        # key -> [(attempt, time)] for each look of the check function that found no mail.
        self.misses = {}
        # The keys that a recovery run took up, those whose order it placed, and those of open cases.
        self.taken_up = set()
        self.ordered_by_recovery = set()
        self.cases = set()
        # key -> the answer that a last retry got as a replay, or None.
        self.audit = {}


class Mail:
    """`asked` is when its handler came to the step, and `sent` is when the mail went out."""

    def __init__(self, id, pid, attempt, asked, sent):
        self.id, self.pid, self.attempt, self.asked, self.sent = id, int(pid), int(attempt), float(asked), float(sent)


BREACHES = (
    "duplicate effect",
    "half-done checkout",
    "open case",
    "started by recovery",
    "answer that does not match the effects",
    "finished, but not replayed",
    "client kept retrying, and got no answer",
)
# A check function can't see a mail that a worker will send when it wakes. These don't fail the run.
FROZEN = "second mail, from a frozen worker (a limit of check functions)"
STALLED = "second mail, from a worker that the machine stalled for a lease (the same limit)"
# Mail times are rounded to milliseconds.
_ROUNDING = 0.002


def check(evidence):
    """The keys behind each of BREACHES, and behind FROZEN and STALLED."""
    found = {name: [] for name in (*BREACHES, FROZEN, STALLED)}
    for key in evidence.keys:
        for name in _findings(key, evidence):
            found[name].append(key)
    return found


def summary(evidence):
    """Counts that show what the run put to the test."""
    complete = {key for key in evidence.keys if all(_effects(key, evidence))}
    untouched = {key for key in evidence.keys if not any(_effects(key, evidence))}
    abandoned = evidence.never_retried - evidence.told.keys()
    return {
        "complete": len(complete),
        "with a client that never retries": len(evidence.never_retried),
        "abandoned without a result": len(abandoned),
        "abandoned, and finished by recovery": len(abandoned & complete & evidence.taken_up),
        "abandoned before any effect, and left so": len(abandoned & untouched),
        "of those, examined by recovery": len(abandoned & untouched & evidence.taken_up),
    }


def _effects(key, evidence):
    return evidence.orders.get(key, []), evidence.charges.get(key, []), evidence.mails.get(key, [])


def _findings(key, evidence):
    effects = orders, charges, mails = _effects(key, evidence)
    excuses = [excuse for mail in mails if (excuse := _excuse(key, mail, evidence))]
    if len(orders) > 1 or len(charges) > 1 or len(mails) - len(excuses) > 1:
        yield "duplicate effect"
    elif len(mails) > 1 and excuses:
        yield excuses[0]
    if any(effects) and not all(effects):
        yield "half-done checkout"
    if key in evidence.cases:
        yield "open case"
    # The order is the first step, so nothing had taken effect before it.
    if key in evidence.ordered_by_recovery:
        yield "started by recovery"

    answers = (evidence.told.get(key, set()) | {evidence.audit.get(key)}) - {None}
    possible = {f"{order} {charge} {mail.id}" for order in orders for charge in charges for mail in mails}
    if len(answers) > 1 or not answers <= possible:
        yield "answer that does not match the effects"
    if key in evidence.audit and evidence.audit[key] is None:
        yield "finished, but not replayed"
    if key not in evidence.never_retried and key not in evidence.told:
        yield "client kept retrying, and got no answer"


def _excuse(key, mail, evidence):
    """A mail is excused if its step stood still for a whole lease, and a later attempt looked for it meanwhile."""
    looks = [
        when
        for attempt, when in evidence.misses.get(key, [])
        if attempt > mail.attempt and mail.asked + evidence.lease - _ROUNDING <= when <= mail.sent + _ROUNDING
    ]
    if not looks:
        return None
    frozen = any(pid == mail.pid and start < mail.sent and mail.asked < end for pid, start, end in evidence.frozen)
    return FROZEN if frozen else STALLED
