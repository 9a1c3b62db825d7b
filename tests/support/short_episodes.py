"""An environment and an agent that any tiny model can play, in a file so that other processes can load them."""

from rewards import even


class Greeting:
    def reset(self, tree):
        self.tree = tree
        return f"the {tree}"

    def get_reward(self):
        return len(self.tree)


def even_unless_flat(completion_ids, is_flat):
    return [0 if flat else share for share, flat in zip(even(completion_ids), is_flat, strict=True)]


async def forgetful(client, row):
    """Takes three turns. The last forgets the first two, so the episode is at least two sequences."""

    async def ask(*texts):
        roles = ("user", "assistant", "user")
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        response = await client.chat.completions.create(
            model="any", messages=messages, extra_body={"return_token_ids": True}
        )
        tokens.extend(response.choices[0].token_ids)
        return response.choices[0].message.content

    tokens = []
    first = await ask(row["tree"])
    await ask(row["tree"], first or "oak", "again")
    await ask(f"{row['tree']} root")
    return even([tokens])[0]
