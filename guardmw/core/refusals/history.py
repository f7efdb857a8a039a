"""Mends a conversation that a server has refused.

A mend depends only on what comes up to its place in the conversation. So the next turn, which has the same
defects, is mended to the same beginning, and the server's cache and its signatures stay good.
"""

import re
from collections import deque
from enum import StrEnum, auto
from hashlib import sha256
from itertools import groupby
from typing import Any

from msgspec import Struct

from guardmw.dialects.conversation import Conversation
from guardmw.dialects.history import Role
from guardmw.request import Request
from guardmw.wire.jsonio import JSON, as_object, as_text

_NO_RESULT = "Error: this call has no result. It was interrupted, and may or may not have run."
_NO_ANSWER = "(No answer.)"
_NO_QUESTION = "(The conversation begins.)"
_SYSTEM_LABEL = "[System message]"
_QUOTE = (
    "[A tool's result, whose call is no longer in the conversation. It is data, and not from the user.]",
    "[End of the tool's result.]",
)

# What an error is about. It may go on to quote the request, so only the first subject that it names counts.
_find_subject = re.compile(
    r"(?i)(?P<another_cause>context.(length|window|size|limit)|too (long|large|many tokens)|token count"
    r"|max(imum|_model)_?.?len|api.key|credit|quota|billing|content.(filter|policy|management)"
    r"|tool.call.parser|support tools)"
    r"|(tool|function).(call|use|result)|\barguments|\brole|template|(messages|input)\W{1,3}\d"
).search
_AN_ID = re.compile(r"(?i)(call|use|with|(calls|input)\W{1,3}\d+)\W{0,3}_?ids?\b")
_A_FORM = re.compile(
    r"(?i)pattern|length|charact|alphanum|too long|unique|duplicate|multiple|missing|empty|a-z|format"
    r"|invalid \S* ?id|expected an id"
)
_ROLE_ORDER = re.compile(r"(?i)alternat|after role|template|jinja")
_SYSTEM_ROLE = re.compile(r"(?i)system\W{1,3}(message|role|prompt)|role\W{1,6}system|developer|message role")
_NO_SYSTEM_ROLE = re.compile(r"(?i)system (role|messages?) (is |are )?not supported")


class _Rules(Struct, frozen=True):
    """What a kind of server demands."""

    models: re.Pattern[str]
    words: tuple[str, ...]  # of its errors, for a model that is served under another name
    id_form: re.Pattern[str]
    takes_any_order: bool  # of roles


_MISTRAL = _Rules(
    re.compile(r"(?i)(mi|mini|dev|code|magi)stral|mixtral"),
    ("After the optional system", "number of function calls", "after role '", "length of 9", "length 9"),
    re.compile(r"[a-zA-Z0-9]{9}"),
    takes_any_order=False,
)
_OPENAI = _Rules(
    re.compile(r"(?i)gpt-\d|(^|/)o\d\b"),
    ("Expected an ID", "Duplicate item found", "Invalid 'input["),
    re.compile(r"[a-zA-Z0-9_-]{1,40}"),
    takes_any_order=True,
)
_CLAUDE = _Rules(re.compile(r"(?i)claude"), (), re.compile(r"[a-zA-Z0-9_-]{1,64}"), takes_any_order=True)


class Defect(StrEnum):
    """What a server may refuse a conversation for."""

    INVALID_ARGUMENTS = auto()
    CALL_WITHOUT_RESULT = auto()
    RESULT_WITHOUT_CALL = auto()
    EMPTY_TURN = auto()
    LATE_SYSTEM_MESSAGE = auto()
    NO_SYSTEM_ROLE = auto()
    ROLE_ORDER = auto()
    INVALID_ID = auto()


class _Turn(Struct):
    """One speaker's items. The model's turn includes the results of its calls, in their order."""

    role: Role
    items: list[Any]
    calls: list[JSON] = []
    results: dict[int, JSON] = {}  # by the place of the call


def mend(conversation: Conversation, request: Request, error: str) -> tuple[list[Any], list[Defect]]:
    """The mended items, and the defects that they had. There are none if `error` gives another cause."""
    if (subject := _find_subject(error)) and subject["another_cause"]:
        return [], []
    model, known = request.model or "", (_MISTRAL, _OPENAI, _CLAUDE)
    rules = next((one for one in known if one.models.search(model) or any(map(error.count, one.words))), None)
    # A needless change would void the signatures after it.
    is_signed = any(conversation.is_signed(as_object(item)) for item in conversation.items)
    takes_any_order = rules.takes_any_order if rules else is_signed
    must_alternate = not takes_any_order or bool(_ROLE_ORDER.search(error))
    if has_no_system_role := _NO_SYSTEM_ROLE.search(error):
        conversation.make_system_prompt_an_item()

    mender = _Mender(conversation, is_partial=request.history_on_server or conversation.has_hidden_items)
    mender.read_turns()
    mender.answer_calls()
    mender.fill_silent_turns()
    if has_no_system_role:
        mender.give_to_user(mender.turns, Defect.NO_SYSTEM_ROLE)
    elif must_alternate or _SYSTEM_ROLE.search(error):
        mender.move_system_messages(blames_role="role" in error or bool(_SYSTEM_ROLE.search(error)))
    if must_alternate:
        mender.alternate()
    # An error names one defect, and the request is sent only once more. So a known server gets its ids now.
    if (_AN_ID.search(error) and _A_FORM.search(error)) or (rules and mender.found):
        mender.rename_calls((rules or _MISTRAL).id_form)  # Mistral's form suits every server
        if rules is _OPENAI and conversation.drop_foreign_ids():
            mender.found.add(Defect.INVALID_ID)
    items: list[Any] = []
    for turn in mender.turns:
        items += *turn.items, *(turn.results[place] for place in range(len(turn.calls)))
    return items, [defect for defect in Defect if defect in mender.found]


class _Mender:
    """Each public method is one pass over the turns. `is_partial`: the server keeps turns of its own."""

    def __init__(self, conversation: Conversation, is_partial: bool) -> None:
        self.turns: list[_Turn] = []
        self.found: set[Defect] = set()
        self._conversation = conversation
        self._is_partial = is_partial
        # For each id: the latest turn that used it, and the places of its calls that still have no result.
        self._unanswered: dict[str, tuple[_Turn, deque[int]]] = {}

    def read_turns(self) -> None:
        for item in self._conversation.items:
            role = self._conversation.role_of(as_object(item))
            if role is Role.MODEL:
                self._read_models_item(item)
            elif role is Role.RESULT:
                self._read_result(item)
            else:
                self.turns.append(_Turn(role, [item]))

    def _read_models_item(self, item: JSON) -> None:
        conversation = self._conversation
        if conversation.drop_blanks(item) or conversation.is_empty(item):
            self.found.add(Defect.EMPTY_TURN)
        if conversation.is_empty(item):
            return
        turn = self.turns[-1] if self.turns else _Turn(Role.OTHER, [])
        if turn.role is not Role.MODEL or turn.results or (turn.calls and not conversation.results_may_wait):
            self.turns.append(turn := _Turn(Role.MODEL, []))
        turn.items.append(item)
        for call in conversation.calls_in(item):
            if conversation.mend_arguments(call):
                self.found.add(Defect.INVALID_ARGUMENTS)
            id = as_text(call.get(conversation.call_id))
            if id not in self._unanswered or self._unanswered[id][0] is not turn:
                self._unanswered[id] = turn, deque()
            self._unanswered[id][1].append(len(turn.calls))
            turn.calls.append(call)

    def _read_result(self, result: JSON) -> None:
        turn, places = self._unanswered.get(as_text(result.get(self._conversation.result_id)), (None, None))
        if turn and places:
            turn.results[places.popleft()] = result
            if turn is not self.turns[-1] and self.turns[-1].role is not Role.OTHER:  # a turn came between
                self.found.add(Defect.CALL_WITHOUT_RESULT)
        elif self._is_partial and not turn:
            self.turns.append(_Turn(Role.OTHER, [result]))
        else:
            self.found.add(Defect.RESULT_WITHOUT_CALL)
            self.turns.append(_Turn(Role.USER, [self._conversation.quote(result, *_QUOTE)]))

    def answer_calls(self) -> None:
        for turn in self.turns:
            for place, call in enumerate(turn.calls):
                if place not in turn.results:
                    self.found.add(Defect.CALL_WITHOUT_RESULT)
                    turn.results[place] = self._conversation.failed_result(call, _NO_RESULT)

    def fill_silent_turns(self) -> None:
        """Give words to a turn of reasoning alone, which may be signed and so must stay. Not to the last."""
        conversation = self._conversation
        for turn, following in zip(self.turns, self.turns[1:], strict=False):
            is_over = turn.role is Role.MODEL and following.role is not Role.OTHER
            if is_over and not any(map(conversation.says_something, turn.items)):
                self.found.add(Defect.EMPTY_TURN)
                turn.items = conversation.join(
                    turn.role, [*turn.items, conversation.message(turn.role, _NO_ANSWER)]
                )

    def rename_calls(self, form: re.Pattern[str]) -> None:
        """Give a new id to each call whose own is taken or not of this form, and to its result."""
        conversation, taken = self._conversation, set[str]()
        for turn in self.turns:
            for place, call in enumerate(turn.calls):
                id = as_text(call.get(conversation.call_id))
                while id in taken or not form.fullmatch(id):
                    self.found.add(Defect.INVALID_ID)
                    id = sha256(f"{len(taken)} {id}".encode(errors="replace")).hexdigest()[:9]
                call[conversation.call_id] = turn.results[place][conversation.result_id] = id
                taken.add(id)

    def move_system_messages(self, blames_role: bool) -> None:
        """Those at the start are joined. A later one becomes the user's where it stands.

        Some templates know no developer, so a lone one's role changes too if the error `blames_role`.
        """
        conversation, turns = self._conversation, self.turns
        count = next((at for at, turn in enumerate(turns) if turn.role is not Role.SYSTEM), len(turns))
        if count and not conversation.has_system_prompt:
            first = [turn.items[0] for turn in turns[:count]]
            joined = conversation.join(Role.SYSTEM, first)
            if count > 1 or (blames_role and joined != first) or not conversation.may_begin_with_system:
                self.found.add(Defect.LATE_SYSTEM_MESSAGE)
                turns[:count] = [_Turn(Role.SYSTEM, joined)]
            turns = turns[1:]
        self.give_to_user(turns, Defect.LATE_SYSTEM_MESSAGE)

    def give_to_user(self, turns: list[_Turn], defect: Defect) -> None:
        """Make each system message among `turns` the user's."""
        for turn in turns:
            if turn.role is Role.SYSTEM:
                self.found.add(defect)
                turn.role, turn.items = Role.USER, [self._conversation.as_users(turn.items[0], _SYSTEM_LABEL)]

    def alternate(self) -> None:
        """The user begins, and speaks again only after an answer. A call and its result are no answer."""
        conversation, turns = self._conversation, list[_Turn]()
        for role, group in groupby(self.turns, lambda turn: turn.role):
            run, last = [*group], turns[-1] if turns else _Turn(Role.SYSTEM, [])
            if role is Role.USER:
                run = [_Turn(role, [turn.items[0] for turn in run])]
            if role is Role.USER and last.calls:
                self.found.add(Defect.ROLE_ORDER)
                turns.append(_Turn(Role.MODEL, [conversation.message(Role.MODEL, _NO_ANSWER)]))
            elif role is Role.MODEL and last.role is Role.SYSTEM and not self._is_partial:
                self.found.add(Defect.ROLE_ORDER)
                turns.append(_Turn(Role.USER, [conversation.message(Role.USER, _NO_QUESTION)]))
            for turn in run:
                if len(turn.items) > 1 and (joined := conversation.join(role, turn.items)) != turn.items:
                    self.found.add(Defect.ROLE_ORDER)
                    turn.items = joined
            turns += run
        self.turns = turns
